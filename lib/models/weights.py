"""Starting weights from anywhere: a netcarve model file, a foreign checkpoint, the Hugging Face Hub, torchvision."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from .. import distributed
from ..data import FOREIGN, IMAGENET_CLASSES, SplitRecord, imagenet_classes
from ..layers import Masks, expand
from ..utils import (
    CardFields,
    Edits,
    UserError,
    check_checkpoint,
    finished_model_file,
    first_line,
    is_checkpoint,
    is_export,
    model_file,
    read_json,
    read_tensors,
)
from .foreign import checkpoint_facts, checkpoint_weights
from .from_timm import timm_facts
from .from_transformers import read_transformers, with_todays_names
from .published import torchvision_facts

# A safetensors file sorts its keys, so its last tensor need not be the head.
HEAD = re.compile(r"((model|net|backbone)\.)*(fc|linear|head|heads\.head)\.weight")
WEIGHTS_FILES = ("model.safetensors", "pytorch_model.bin", "model.pt")


@dataclass
class Weights:
    """A network's tensors by name, and what their source says about them."""

    source: str
    tensors: dict[str, Tensor]
    card: CardFields | None = None  # a netcarve file's
    hints: CardFields = field(default_factory=dict)  # fields of a card, where the publisher gives them
    notes: dict[str, Any] = field(default_factory=dict)  # a netcarve file's
    masks: Masks = field(default_factory=dict)  # a netcarve file's
    is_described: bool = False  # whether their library says which view and normalisation they take

    @property
    def facts(self) -> CardFields:
        """All that is known of the model, under the names of a card's fields: its classes, view, split and so on."""
        return self.card or self.hints

    @property
    def outputs(self) -> int | None:
        """The number of outputs of the last layer."""
        if "outputs" in self.hints:
            return self.hints["outputs"] or None
        layers = {key: tensor for key, tensor in self.tensors.items() if tensor.ndim > 1 and tensor.numel() > 3}
        heads = [tensor for key, tensor in layers.items() if HEAD.fullmatch(key)] or list(layers.values())
        return len(heads[-1]) if heads else None

    @property
    def class_count(self) -> int | None:
        """The number of classes that those outputs tell apart. A single output tells two apart."""
        return 2 if self.outputs == 1 and self.task == "classifier" else self.outputs

    @property
    def split(self) -> SplitRecord:
        """What is known of the pictures that these weights have learnt from."""
        if self.card:
            return self.card.get("split", {})
        return {"unlisted": [{"dataset": FOREIGN, "outputs": self.class_count}]}

    @property
    def edits(self) -> Edits:
        """The changes of structure that a model file records."""
        return (self.card or {}).get("edits", {})

    @property
    def is_detector(self) -> bool:
        """Whether these are a RetinaFace's."""
        return "ClassHead.0.conv1x1.weight" in self.tensors

    @property
    def task(self) -> str:
        """The name of the task that these are for."""
        return "detector" if self.is_detector else self.facts.get("own_task") or "classifier"

    @property
    def is_supernet(self) -> bool:
        """Whether these are those of a resnet_nas supernet."""
        return "resnet_nas" in self.notes


def _from_hub(repository: str, name: str, may_be_unknown: bool) -> str | None:
    """The path of a downloaded file, or None if the repository has none of that name.

    Without a network, only the cache can tell. If it cannot, that is an error unless the file `may_be_unknown`.
    """
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        return hf_hub_download(repository, name)
    except LocalEntryNotFoundError:
        if may_be_unknown or try_to_load_from_cache(repository, name) is not None:
            return None
        raise UserError(f"cannot get {name} of hf:{repository}; check the name and the network") from None
    except EntryNotFoundError:
        return None
    except Exception as error:  # the client's errors differ from one version, and one transport, to the next
        raise UserError(f"cannot get hf:{repository} ({first_line(error)}); check the name and network") from None


def _published(place: str) -> tuple[Any, dict[str, Any]]:
    """The content and the facts of a timm or transformers model, on the Hub or in a folder."""

    def fetch(name: str) -> str | None:
        if os.path.isdir(place):
            return os.path.join(place, name) if os.path.isfile(os.path.join(place, name)) else None
        return _from_hub(place, name, may_be_unknown=name in WEIGHTS_FILES)

    config_file = fetch("config.json")
    config = read_json(config_file, 16) if config_file else {}
    if "model_type" in config and "architecture" not in config:
        return read_transformers(place, config, has_processor=bool(fetch("preprocessor_config.json")))
    path = next(filter(None, map(fetch, WEIGHTS_FILES)), None)
    if not path:
        raise UserError(f"cannot get model.safetensors from {place}; check the name and the network")
    return read_tensors(path), timm_facts(config)


def _with_classes(weights: Weights) -> Weights:
    """A published head of 1,000 outputs is ImageNet's, unless its publisher names others."""
    if "classes" not in weights.hints and weights.outputs == IMAGENET_CLASSES:
        weights.hints["classes"] = list(imagenet_classes())
    return weights


def read_weights(source: str) -> Weights:
    """Read a file, a run folder, a model's folder or hf:OWNER/NAME. All ranks must call it; rank 0 downloads."""
    hints: CardFields = {}
    if is_export(source) and not source.startswith("hf:"):
        raise UserError(
            f"{source} is an exported graph, and this run needs PyTorch weights; give the checkpoint that it was "
            "exported from, with its --model, or if netcarve exported it, its model.pt"
        )
    is_published = source.startswith("hf:") or (
        Path(source, "config.json").is_file() and not model_file(source).is_file()
    )
    if is_published:
        content, hints = distributed.on_main(lambda: _published(source.removeprefix("hf:")))
    else:
        content = read_tensors(finished_model_file(source))
    if is_checkpoint(content):
        content = check_checkpoint(content, "model", source)
        card, tensors, masks = with_todays_names(content["card"], *expand(content))
        return Weights(source, tensors, card, notes=content["notes"], masks=masks)
    weights = Weights(source, checkpoint_weights(content, source), hints=hints, is_described="mean" in hints)
    if not is_published:
        weights.hints = checkpoint_facts(content, weights.class_count)
    return _with_classes(weights)


def torchvision_weights(name: str) -> Weights:
    """Get a torchvision model's default weights. All ranks must call it; rank 0 downloads."""
    from torchvision.models import get_model_weights

    published = get_model_weights(name)["DEFAULT"]

    def fetch() -> dict[str, Tensor]:
        try:
            return dict(published.get_state_dict(progress=False, weights_only=True))
        except (OSError, RuntimeError) as error:
            advice = f"download {published.url} and give it to --init"
            raise UserError(f"cannot get torchvision's {name} weights ({first_line(error)}); {advice}") from None

    tensors = distributed.on_main(fetch)
    if name in ("googlenet", "inception_v3"):  # netcarve leaves out their auxiliary heads
        tensors = {key: value for key, value in tensors.items() if not key.lower().startswith("aux")}
    # DenseNet's files predate the rule that a module's name has no dot.
    tensors = {re.sub(r"(denselayer\d+\.[a-z]+)\.(\d)", r"\1\2", key): value for key, value in tensors.items()}
    return _with_classes(Weights(f"torchvision's {name}", tensors, hints=torchvision_facts(name), is_described=True))
