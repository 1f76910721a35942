"""The three search algorithms on a table, with and without a budget: python benchmarks/table_search.py TABLE PLOT.png

Each makes 100 runs of 100 evaluations. A run's first 50 evaluations are the whole of a run of 50.
"""

import csv
import statistics
import sys
import tempfile
from pathlib import Path

from common import run_script

from lib import nas, plots

NAMES = {"ga": "genetic, with the surrogate", "evolution": "regularised evolution", "random": "random"}


def main(path: Path, plot: Path) -> None:
    median = statistics.median_low(entry.cost.macs for entry in nas.load_table(str(path)).entries.values())
    budgets = {"no budget": (), "FLOPs at most the median": ("--max-macs", median)}
    with plots.figure(plot, columns=2, size=(10, 4)) as panels:
        for axes, (title, budget) in zip(panels, budgets.items(), strict=True):
            for algorithm, name in NAMES.items():
                flags = ("--table", path, "--algorithm", algorithm, "--evaluations", 100, "--repeats", 100, *budget)
                with tempfile.TemporaryDirectory() as folder:
                    run_script("search_ga.py", *flags, keep=Path(folder))
                    rows = csv.DictReader(Path(folder, "regret.csv").read_text().splitlines())
                regrets = [float(row["mean_regret"]) for row in rows]
                print(f"{title}, {name}: {regrets[49]:.3f} at 50, {regrets[99]:.3f} at 100", flush=True)
                axes.plot(range(1, 101), regrets, label=name)
            plots.regret_axes(axes)
            axes.set_title(title)
        panels[1].legend(loc="lower left")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]))
