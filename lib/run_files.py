"""Which files in a folder are a run's, so that --overwrite deletes those and nothing else."""

import re
import shutil
from pathlib import Path

from .files import script_of

__all__: list[str] = []

FILES = re.compile(
    r"config\.yaml|log\.txt|(last|model|start|stop|pruned|features)\.pt|model\.(onnx|int8\.onnx|pt2)"
    r"|(result|arch|space|detections|trace|latency)\.json"
    r"|(metrics|candidates|predictions|batches|speedup|phases)\.csv"
    r"|(curves|pareto|density|features|batch|precision-recall)\.png"
    r"|(confusion|repeats|regret|sweep|sensitivity|widths|models|layers)\.(csv|png)"
)
OUTPUT_FOLDERS = ("tb", "sizes", "epochs", "predictions", "drawn")  # all that is in these is the run's
INNER_RUNS = re.compile(
    r"(seed|source|round|phase|model)-\d+|winner|pretrain|rewind|admm|\w+-(sparsity|compression)-[\d.e-]+|\w+-pruned"
)


def held_in(folder: Path) -> list[Path]:
    """What has a name that a run may write."""
    paths = sorted(folder.iterdir())
    return [p for p in paths if FILES.fullmatch(p.name) or p.name in OUTPUT_FOLDERS or INNER_RUNS.fullmatch(p.name)]


def delete_run(folder: Path) -> None:
    """An inner folder stays if it holds anything else, or another script's run."""
    owner = script_of(folder / "config.yaml")
    for path in held_in(folder):
        if path.is_symlink() or not path.is_dir():
            path.unlink()
        elif path.name in OUTPUT_FOLDERS:
            shutil.rmtree(path)
        elif script_of(path / "config.yaml") in (owner, None):
            delete_run(path)
            (path / ".lock").unlink(missing_ok=True)
            if not any(path.iterdir()):
                path.rmdir()
