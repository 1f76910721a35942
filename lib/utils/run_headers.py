"""The first line of a config.yaml, which marks a folder as a run and names its script."""

import re
from contextlib import suppress
from pathlib import Path

from .errors import UserError
from .files import model_file, read_text


def script_of(settings: Path) -> str | None:
    """Return the script that a recipe or a config.yaml names in its first line, as in `# prune.py admm: ...`."""
    with suppress(UserError):
        found = re.match(r"# (.+?\.py)\b[ \w]*:", read_text(settings))
        if found:
            return found[1]
    return None


def header(script: str) -> str:
    """Return config.yaml's first line."""
    return f"# {script}: the settings of this run\n"


def owner_of(folder: Path) -> str | None:
    """Return the script whose run the folder holds, if any."""
    script = script_of(folder / "config.yaml")
    return script if script and read_text(folder / "config.yaml").startswith(header(script).strip()) else None


def finished_model_file(path: str | Path) -> Path:
    """Return the `model_file` of a path. That of a run which has not finished is half trained, and is refused."""
    file = model_file(path)
    if file.name == "model.pt" and owner_of(file.parent) and not file.with_name("result.json").exists():
        advice = f"finish it with --resume --out {file.parent}, or copy its model.pt elsewhere to use it as it is"
        raise UserError(f"the run in {file.parent} has not finished; {advice}")
    return file
