"""The input that published weights were made for, as the fields of a card."""

from ..data import INTERPOLATIONS
from ..utils import CardFields, UserError


def published_view(size: int, resized: int, interpolation: str, squash: bool = False) -> CardFields:
    """Return the view that resizes a picture's shorter side to `resized` pixels, and crops `size` of them."""
    if interpolation not in INTERPOLATIONS:
        raise UserError(f"the model's pictures are resized by {interpolation!r}, which Pillow does not have")
    return {"image_size": size, "crop_fraction": size / resized, "interpolation": interpolation, "squash": squash}


def torchvision_facts(name: str) -> CardFields:
    """Return the normalisation and the view of a torchvision model's default weights."""
    from torchvision.models import get_model_weights

    transform = get_model_weights(name)["DEFAULT"].transforms()
    facts = {"mean": list(transform.mean), "std": list(transform.std)}
    if name in ("googlenet", "inception_v3"):  # trained on [-1, 1]
        facts = {"mean": [0.5] * 3, "std": [0.5] * 3}
    return facts | published_view(transform.crop_size[0], transform.resize_size[0], transform.interpolation.value)
