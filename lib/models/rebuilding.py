"""Writing the function that builds a torchvision network whose head or first layer its trainer has replaced."""

from collections.abc import Mapping

from torch import Tensor, nn


def _linear(weight: Tensor, has_bias: bool) -> str:
    return f"nn.Linear({weight.shape[1]}, {len(weight)}{'' if has_bias else ', bias=False'})"


def _head(name: str, tensors: Mapping[str, Tensor]) -> str | None:
    """The code of a linear layer, or of a Sequential. Layers without weights leave no trace, and are guessed."""
    if f"{name}.weight" in tensors:
        matrix = tensors[f"{name}.weight"]
        return _linear(matrix, f"{name}.bias" in tensors) if matrix.ndim == 2 else None
    places = [key.split(".")[1] for key in tensors if key.startswith(f"{name}.")]
    if not places or not all(place.isdecimal() for place in places):
        return None
    layers, needs_activation = [], False
    for place in range(max(map(int, places)) + 1):
        weight = tensors.get(f"{name}.{place}.weight")
        if weight is None:
            layers.append("nn.ReLU()" if needs_activation else "nn.Dropout()")
            needs_activation = False
        elif weight.ndim == 2:
            layers.append(_linear(weight, f"{name}.{place}.bias" in tensors))
            needs_activation = True
        else:
            layers.append(f"nn.BatchNorm1d({len(weight)})")
    return f"nn.Sequential({', '.join(layers)})"


def _stem(name: str, stem: nn.Conv2d, tensors: Mapping[str, Tensor]) -> str | None:
    weight = tensors.get(f"{name}.weight")
    if weight is None or weight.ndim != 4:
        return None
    sizes = f"{weight.shape[1]}, {len(weight)}, {weight.shape[2]}, {stem.stride[0]}, {weight.shape[2] // 2}"
    return f"nn.Conv2d({sizes}, bias={f'{name}.bias' in tensors})"


def _attribute(name: str) -> str:
    return "net" + "".join(f"[{part}]" if part.isdecimal() else f".{part}" for part in name.split("."))


def builder_advice(architecture: str, net: nn.Module, head: str, tensors: Mapping[str, Tensor]) -> str | None:
    """Say which FILE.py:FUNCTION fits these tensors, if they differ from the network only in its head and its stem."""
    state, head = net.state_dict(), head.partition(".")[0]
    differing = {
        key
        for key in state.keys() | tensors.keys()
        if not (key in state and key in tensors and state[key].shape == tensors[key].shape)
        and not key.endswith("num_batches_tracked")
    }
    stem_name, stem = next((name, layer) for name, layer in net.named_modules() if isinstance(layer, nn.Conv2d))
    if not all(key.startswith((f"{head}.", f"{stem_name}.")) for key in differing):
        return None
    code = {head: _head(head, tensors)}
    if any(key.startswith(f"{stem_name}.") for key in differing):
        code[stem_name] = _stem(stem_name, stem, tensors)
    if None in code.values():
        return None
    changes = "".join(f"{_attribute(name)} = {layer}; " for name, layer in code.items())
    function = f"def build(): net = torchvision.models.{architecture}(); {changes}return net"
    return (
        f"write your network into net.py, as `import torchvision; from torch import nn` and `{function}`, "
        "compare its activations and strides with your training code, and give --model net.py:build"
    )
