"""Are our view and logits those of a Hub model's own library? python benchmarks/same_as_library.py [MODEL...]

A backbone has no logits, so its last hidden state is compared.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import timm
import torch
import transformers
import typer
from common import DATA_DIR, benchmark
from PIL import Image

from lib.data import DataSpec, load_test_folder, open_picture
from lib.data.folders import find_pictures
from lib.models import ModelSpec, read_weights, starting_model

MODELS = (
    *("timm/resnet18.a1_in1k", "timm/mobilenetv3_large_100.ra_in1k", "timm/efficientnet_b0.ra_in1k"),
    *("timm/deit_small_patch16_224.fb_in1k", "timm/swin_tiny_patch4_window7_224.ms_in1k"),
    *("timm/convnext_tiny.fb_in1k", "timm/regnety_002.pycls_in1k", "timm/densenet121.ra_in1k"),
    *("microsoft/resnet-50", "google/vit-base-patch16-224", "facebook/dinov2-small", "facebook/vit-mae-base"),
)
VIEW = ("image_size", "crop_fraction", "interpolation", "squash", "aspect", "border", "crop_rounds_down", "classes")


def own_library(name: str, is_backbone: bool) -> tuple[Callable[[Image.Image], torch.Tensor], Any]:
    """The library's own preprocessing, and its network."""
    if name.startswith("timm/"):
        net = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
        return timm.data.create_transform(**timm.data.resolve_model_data_config(net)), net
    processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    loader = transformers.AutoModel if is_backbone else transformers.AutoModelForImageClassification
    settings: dict[str, Any] = {"mask_ratio": 0.0} if "mae" in name else {}
    theirs = loader.from_pretrained(name, **settings).eval()
    return (lambda picture: processor(picture, return_tensors="pt").pixel_values[0]), lambda images: theirs(images)[0]


@benchmark
@torch.no_grad()
def main(models: Annotated[list[str] | None, typer.Argument()] = None, pictures: int = 16) -> None:
    folder = Path(DATA_DIR, "imagenet-small", "val")
    paths = find_pictures(folder)[::37][:pictures]
    for name in models or MODELS:
        weights = read_weights(f"hf:{name}")
        spec = DataSpec(str(folder), **{key: weights.facts[key] for key in VIEW if key in weights.facts})
        model = starting_model(ModelSpec(), load_test_folder(spec, torch.device("cpu")), weights).eval()
        is_backbone = model.card.untrained_head
        preprocess, theirs = own_library(name, is_backbone)
        views = torch.stack([model.card.view.of_picture(open_picture(path)) for path in paths]).permute(0, 3, 1, 2)
        inputs = model.normalise(views / 255)
        wanted_inputs = torch.stack([preprocess(Image.open(path).convert("RGB")) for path in paths])
        outputs, wanted = model(views / 255), theirs(wanted_inputs)
        if is_backbone:  # the mean does not depend on the order of the patches, which an MAE shuffles
            outputs, wanted = next(model.net.children())(inputs)[0].mean(1), wanted.mean(1)
        pixels, logits = (inputs - wanted_inputs).abs().max(), (outputs - wanted).abs().max() / wanted.abs().max()
        print(f"{name}: the inputs differ by {pixels:.1e}, and the outputs by {logits:.1e} of their scale")
