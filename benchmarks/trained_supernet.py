"""One trained supernet against four prunings of the published ResNet-20: python benchmarks/trained_supernet.py FOLDER

`prune.py channels` fine-tunes for --epochs at each budget. The supernet trains once, for as many epochs as those
together, and a short search takes each model out of it. At 42% no subnet is trained, so that one borrows
from its neighbours, and stands beside a pruning with no fine-tuning. FOLDER keeps the runs, which resume.
"""

from pathlib import Path

from common import PUBLISHED, benchmark, run_script

BUDGETS = ("70%", "50%", "35%", "25%")


@benchmark
def main(folder: Path, epochs: int = 2) -> None:
    parts = ("--space", "model", "--remove", "channels", "heads", "blocks")  # which are what a pruning has
    flags = (*parts, "--train-macs", *BUDGETS, "--epochs", epochs * len(BUDGETS))
    supernet, seconds = run_script("train_supernet.py", *PUBLISHED, *flags, keep=folder / "supernet"), 0.0
    for budget in BUDGETS:
        search = ("--supernet", folder / "supernet", "--max-macs", budget, "--evaluations", 8)
        subnet = run_script("search_ga.py", *search, keep=folder / f"subnet-{budget[:-1]}")
        pruning = ("--max-macs", budget, "--epochs", epochs, "--no-test-curve")
        pruned = run_script("prune.py channels", *PUBLISHED, *pruning, keep=folder / f"pruned-{budget[:-1]}")
        seconds += pruned["train_seconds"]
        figures = f"{pruned['top1']:.2f}, and {pruned['pruned_top1']:.2f} before its fine-tuning"
        print(f"{budget}: the supernet gives {subnet['top1']:.2f}; prune.py channels {figures}")
    print(f"training took {supernet['train_seconds']:.0f} s for the supernet, and {seconds:.0f} s for the prunings")
    between = ("--max-macs", "42%")
    search_between = ("--supernet", folder / "supernet", *between, "--evaluations", 8)
    subnet = run_script("search_ga.py", *search_between, keep=folder / "subnet-42")
    pruned = run_script("prune.py channels", *PUBLISHED, *between, "--epochs", 0, keep=folder / "pruned-42")
    print(f"42%: the supernet gives {subnet['top1']:.2f}; prune.py channels {pruned['top1']:.2f} with no fine-tuning")
