"""Does a search by fine-tuning grow with its candidates? python benchmarks/search_memory.py SUPERNET"""

import argparse
from pathlib import Path

from common import run_script

BRIEF = ("--fitness", "finetune", "--epochs", 1, "--limit-train", 64, "--limit-eval", 64, "--calibration-images", 32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("supernet", type=Path)
    supernet = parser.parse_args().supernet.resolve()
    for evaluations in (40, 400):
        result = run_script("search_ga.py", "--supernet", supernet, *BRIEF, "--evaluations", evaluations)
        print(f"{result['candidates']} candidates: {result['peak_mb']:.0f} MB at the peak", flush=True)


if __name__ == "__main__":
    main()
