"""What a result is a result of: the script, method, model, data set and seed that result.json starts with."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..utils import WRITTEN_BY, UserError, model_file, read_checkpoint
from ..utils.validation import as_list

IDENTITY = ("script", "method", "model", "dataset", "seed")
METHOD_FLAGS = ("command", "method", "pruner", "strategy", "algorithm")  # together they name a method: `sparse rigl`
MODES = ("results", "predictions", "predict", "detect", "evaluate")  # flags that make a run do this, and not train
# The first of these that is set names the data.
DATA_FLAGS = ("predict", "evaluate", "ground-truth", "labels", "dataset", "table", "detect")


def _words(settings: Mapping[str, object], *flags: str) -> list[str]:
    return [str(value) for flag in flags if settings.get(flag) for value in as_list(settings[flag])]


def _model_file(*sources: Any) -> Mapping[str, Any]:
    """The content of the first of these that is one of netcarve's model files, or a run with one."""
    for source in filter(None, sources):
        with suppress(UserError):
            return read_checkpoint(model_file(source), "model")
    return {"card": {}, "notes": {}}


def _method(script: str, settings: Mapping[str, object], folder: Path) -> str:
    words = [Path(word).name for word in _words(settings, *METHOD_FLAGS)]
    if settings.get("pruner") and folder.name.startswith("unpruned-"):  # the --control of a sweep
        words[-1] = "unpruned"
    if script == "search_ga.py" and settings.get("max-drop") is not None:
        words = ["fastest"]
    if script not in WRITTEN_BY:  # a user's own
        words.insert(0, Path(script).stem)
    is_trained = (folder / "metrics.csv").exists() or (folder / "last.pt").exists()
    mode = next((flag for flag in MODES if settings.get(flag) and not is_trained), None)
    training = "evaluate" if settings.get("epochs") == 0 else "distillation" if settings.get("teacher") else "train"
    return " ".join(words) or mode or ("profile" if script == "profile_model.py" else training)


def identify(script: str, settings: Mapping[str, object], folder: Path, result: Mapping[str, object]) -> dict[str, Any]:
    """Return the keys of IDENTITY for a run of a script such as `prune.py`. It works for runs of any release."""
    sources = () if "model" in result else (folder, settings.get("init"), settings.get("supernet"))
    models = [result.get("model"), _model_file(*sources)["card"].get("name"), *_words(settings, "model", "init")]
    data = next(filter(None, (_words(settings, flag) for flag in DATA_FLAGS)), [])
    if settings.get("supernet") and not settings.get("dataset"):  # a search takes its supernet's data
        data = _words(_model_file(settings["supernet"])["notes"].get("split", {}), "dataset") or data
    model, dataset = next(filter(None, models), None), " ".join(data) or None
    method = _method(script, settings, folder)
    return {"script": script, "method": method, "model": model, "dataset": dataset, "seed": settings.get("seed")}
