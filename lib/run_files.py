"""Which files in a folder are a run's, so that --overwrite deletes those and nothing else."""

import re
import shutil
from pathlib import Path

from .files import read_text, script_of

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


def header(script: str) -> str:
    """config.yaml's first line."""
    return f"# {script}: the settings of this run\n"


def owner_of(folder: Path) -> str | None:
    """The script whose run the folder holds, if any."""
    script = script_of(folder / "config.yaml")
    return script if script and read_text(folder / "config.yaml").startswith(header(script).strip()) else None


def held_in(folder: Path) -> list[Path]:
    """What has a name that a run may write."""

    def is_runs(path: Path) -> bool:
        if path.is_dir():
            return path.name in OUTPUT_FOLDERS or bool(INNER_RUNS.fullmatch(path.name))
        return bool(FILES.fullmatch(path.name))

    return sorted(filter(is_runs, folder.iterdir()))


def delete_run(folder: Path) -> None:
    """An inner folder stays if it is no run of the same script, or holds anything else."""
    owner = owner_of(folder)
    for path in held_in(folder):
        if path.is_symlink() or not path.is_dir():
            path.unlink()
        elif path.name in OUTPUT_FOLDERS:
            shutil.rmtree(path)
        elif owner and owner_of(path) == owner:
            delete_run(path)
            (path / ".lock").unlink(missing_ok=True)
            if not any(path.iterdir()):
                path.rmdir()
