"""Does a search beat `prune.py channels` with no training? python benchmarks/part_search.py FOLDER 50 35 25

The network is the published ResNet-56 or, with --hub, timm's ResNet-18 on imagenet-small. The controls are uniform
narrowing, and random search with as many evaluations. All get the same refit. FOLDER keeps the runs, which resume.
"""

from pathlib import Path

from common import DATA_DIR, RESNET56, benchmark, run_script

from lib import nas
from lib.checkpoint import load_model
from lib.models import read_weights
from lib.nas.allocations import Allocations
from lib.profiling import Budget
from lib.utils import write_json

PICTURES = ("--dataset", Path(DATA_DIR, "imagenet-small").absolute(), "--val-fraction", 0.2)
RESNET18 = ("--init", "hf:timm/resnet18.a1_in1k", *PICTURES, "--calibration-images", 256)


@benchmark
def main(folder: Path, percents: list[int], hub: bool = False, evaluations: int = 64, controls: bool = True) -> None:
    network, supernet = RESNET18 if hub else RESNET56, folder / "supernet"
    run_script("train_supernet.py", *network, "--space", "model", "--epochs", 0, keep=supernet)
    space = nas.PartSpace.from_note(load_model(supernet), read_weights(str(supernet)).notes["parts"])
    for percent in percents:
        budget, whole = ("--max-macs", f"{percent}%"), space.cost(space.largest()).macs
        uniform = Allocations(space, Budget(whole * percent // 100)).scaled([1] * len(space.names))
        write_json(arch := folder / f"uniform-{percent}.json", space.describe(uniform))
        search = ("search_ga.py", "--supernet", supernet, *budget, "--evaluations")
        commands = {"channels": ("prune.py channels", *network, *budget, "--epochs", 0), "ga": (*search, evaluations)}
        if controls:
            commands["uniform"] = (*search, 1, "--arch", arch)
            commands["random"] = (*search, evaluations, "--algorithm", "random")
        for name, command in commands.items():
            found = run_script(*command, keep=folder / f"{name}-{percent}")
            cost = f"{found['macs'] / whole:.1%} of the MACs, in {found['wall_seconds'] / 60:.1f} minutes"
            print(f"{percent}%, {name}: top-1 {found['top1']:.2f} at {cost}")
