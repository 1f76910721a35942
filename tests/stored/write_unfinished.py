"""Writes searches that an earlier release has stopped midway: python tests/stored/write_unfinished.py ITS_CHECKOUT"""

import json
import os
import shutil
import sys
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path

HERE, CHECKOUT = Path(__file__).resolve().parent, Path(sys.argv[1]).resolve()
sys.path[:1] = [str(CHECKOUT / "tests"), str(CHECKOUT)]

import shortcuts  # noqa: E402
from helpers import in_process  # noqa: E402

from lib.nas.scoreboard import Scoreboard  # noqa: E402
from lib.runs import resuming  # noqa: E402

DATA = ("--limit-train", 64, "--limit-eval", 64, "--data-dir", "/data", "--calibration-images", 32)
SEARCH = (*DATA, "--population", 3, "--children", 2, "--generations", 3, "--latency-runtime", "pytorch")
SEARCHES = {
    "budget": ("--supernet", "supernet", *SEARCH),
    "tuned": ("--supernet", "supernet", *SEARCH, "--fitness", "finetune", "--epochs", 1),
    "parts": ("--init", "classifier", *SEARCH, "--max-macs", "60%"),
    "bounded": ("--init", "classifier", *SEARCH, "--max-drop", 20, "--latency-samples", 2),
}


def stop_after_two_generations(board, *arguments, note=Scoreboard.note_generation):
    note(board, *arguments)
    if len(board.history) == 2:
        raise KeyboardInterrupt


def main():
    shortcuts.take()
    os.chdir(root := Path(tempfile.mkdtemp()).resolve())
    Path("space.json").write_text(
        json.dumps({"planes": [2, 4], "depths": [[1, 2], 1], "scales": [1, 2], "kernels": [3]})
    )
    small = ("--image-size", 12, "--data-dir", "/data", "--epochs", 1)
    in_process("train_cifar.py", "--model", "wrn-10-0.25", *small, "--val-fraction", 0.1, "--out", "classifier")
    in_process("train_supernet.py", "--space", "space.json", *small, *DATA, "--batch-size", 16, "--out", "supernet")
    Scoreboard.note_generation = stop_after_two_generations
    for name, flags in SEARCHES.items():
        with suppress(KeyboardInterrupt):
            in_process("search_ga.py", *flags, "--out", name)
        resuming.closed()
        shutil.copy(f"{name}/candidates.csv", f"{name}-candidates.csv")
    paths = [path for name in SEARCHES for path in Path(name).iterdir() if path.suffix in (".pt", ".yaml", ".json")]
    paths += [*Path().glob("*.csv"), Path("classifier/model.pt"), Path("supernet/model.pt")]
    with zipfile.ZipFile(HERE / "unfinished-searches.zip", "x", zipfile.ZIP_LZMA) as archive:
        for path in sorted(paths):
            content = path.read_bytes()
            archive.writestr(str(path), content if path.suffix == ".pt" else content.replace(f"{root}/".encode(), b""))


if __name__ == "__main__":
    main()
