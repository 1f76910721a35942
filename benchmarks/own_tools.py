"""Search checkpoints that the real training tools wrote, and compare predict.py with each tool's own answers.

python benchmarks/own_tools.py FOLDER [TOOL...]        # needs: pip install lightning accelerate

Each tool fine-tunes a small network on `hymenoptera` for three epochs, at 96 pixels.
"""

import argparse
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
import timm
import torch
import torchvision
import typer
from common import DATA_DIR, benchmark, run_script
from PIL import Image
from timm.utils import CheckpointSaver, ModelEmaV3
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision import transforms

SIZE, CLASSES = 96, ["bees", "ants"]  # not in sorted order
PHOTOS = Path(DATA_DIR, "hymenoptera").absolute()
NORMALISE = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
# The checkpoint, the flags that it needs beside it, and the tool's own probabilities of CLASSES for a picture.
Trained = tuple[Path, list[object], Callable[[Image.Image], Tensor]]


def photos(transform: Any) -> torchvision.datasets.ImageFolder:
    return torchvision.datasets.ImageFolder(str(PHOTOS / "train"), transform, lambda label: 1 - label)


def resnet18(outputs: int) -> nn.Module:
    net = torchvision.models.resnet18(num_classes=outputs)
    pretrained = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=outputs)
    net.load_state_dict(pretrained.state_dict())
    return net


def train(net: nn.Module, transform: Any, loss: Callable[[Tensor, Tensor], Tensor], after: Any = None) -> Any:
    optimizer = torch.optim.AdamW(net.parameters(), 5e-4)
    for images, labels in [*DataLoader(photos(transform), 16, shuffle=True)] * 3:
        optimizer.zero_grad()
        loss(net(images), labels).backward()
        optimizer.step()
        if after:
            after(net)
    net.eval()
    return optimizer


def by_lightning(folder: Path) -> Trained:
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self, data: Path, classes: list[str], image_size: int) -> None:
            super().__init__()
            self.save_hyperparameters()
            self.model, self.loss = resnet18(2), nn.CrossEntropyLoss(torch.ones(2))

        def training_step(self, batch: Any) -> Tensor:
            return self.loss(self.model(batch[0]), batch[1])

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW(self.parameters(), 5e-4)

    crop = transforms.Resize(round(SIZE / 0.875)), transforms.CenterCrop(SIZE)
    view, module = transforms.Compose([*crop, transforms.ToTensor(), NORMALISE]), Classifier(PHOTOS, CLASSES, SIZE)
    trainer = lightning.Trainer(max_epochs=3, default_root_dir=folder, enable_progress_bar=False)
    trainer.fit(module, DataLoader(photos(view), 16, shuffle=True))
    trainer.save_checkpoint(file := folder / "best.ckpt")
    return file, ["--model", "resnet18"], lambda picture: module.eval().model(view(picture)[None])[0].softmax(0)


def by_timm(folder: Path) -> Trained:
    net = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=2)
    settings = {"model": "resnet18", "img_size": SIZE, "input_size": None, "mean": None, "std": None, "crop_pct": None}
    view = timm.data.create_transform(**timm.data.resolve_data_config(settings, model=net))
    average = ModelEmaV3(net, decay=0.8)
    optimizer = train(net, view, nn.CrossEntropyLoss(), average.update)
    saver = CheckpointSaver(net, optimizer, argparse.Namespace(**settings), average, checkpoint_dir=str(folder))
    saver.save_checkpoint(0, metric=1.0)
    flags: list[object] = ["--model", "resnet18", "--classes", *CLASSES]
    return folder / "model_best.pth.tar", flags, lambda picture: average.module(view(picture)[None])[0].softmax(0)


def by_transformers(folder: Path) -> Trained:
    import transformers

    name, labels = "microsoft/resnet-50", dict(enumerate(CLASSES))
    processor = transformers.AutoImageProcessor.from_pretrained(name, size={"shortest_edge": SIZE}, backend="pil")
    loader = transformers.AutoModelForImageClassification
    net = loader.from_pretrained(name, id2label=labels, ignore_mismatched_sizes=True)

    def view(picture: Image.Image) -> Tensor:
        return processor(picture, return_tensors="pt").pixel_values[0]

    examples = [{"pixel_values": image, "labels": label} for image, label in photos(view)]
    settings = transformers.TrainingArguments(str(folder), num_train_epochs=3, learning_rate=5e-4, disable_tqdm=True)
    transformers.Trainer(net, settings, train_dataset=examples, processing_class=processor).train()
    return next(folder.glob("checkpoint-*")), [], lambda picture: net.eval()(view(picture)[None]).logits[0].softmax(0)


def by_plain_loop(folder: Path) -> Trained:
    net, view = resnet18(1), transforms.Compose([transforms.Resize((SIZE, SIZE)), transforms.ToTensor(), NORMALISE])
    train(net, view, lambda logits, labels: nn.BCEWithLogitsLoss()(logits[:, 0], labels.float()))
    torch.save(net.state_dict(), file := folder / "weights.pth")

    def probabilities(picture: Image.Image) -> Tensor:
        second = net(view(picture)[None])[0].sigmoid()
        return torch.cat([1 - second, second])

    return file, ["--model", "resnet18", "--image-size", SIZE, "--squash", "--classes", *CLASSES], probabilities


TOOLS = {"lightning": by_lightning, "timm": by_timm, "transformers": by_transformers, "plain": by_plain_loop}


def write_table(path: Path) -> Path:
    pictures = sorted(PHOTOS.glob("*/*/*.*"))
    rows = [{"image": str(file), "label": file.parent.name, "split": file.parts[-3]} for file in pictures]
    pd.DataFrame(rows).to_csv(path, index=False)
    return path


@benchmark
def main(folder: Path, tools: Annotated[list[str] | None, typer.Argument()] = None, max_minutes: float = 1) -> None:
    for tool in tools or TOOLS:
        (place := folder / tool).mkdir(parents=True)
        torch.manual_seed(0)
        weights, flags, own_probabilities = TOOLS[tool](place)
        run_script("profile_model.py", weights, *flags, "--export", "onnx", keep=place / "start")
        command = [sys.executable, str(place / "start/predict.py"), str(PHOTOS / "val")]
        lines = [line.split("\t") for line in subprocess.check_output(command, text=True).splitlines()]
        with torch.no_grad():
            theirs = [own_probabilities(Image.open(path).convert("RGB")) for path, _, _ in lines]
        same = sum(name == CLASSES[shares.argmax()] for (_, name, _), shares in zip(lines, theirs, strict=True))
        gap = max(abs(float(line[2]) - float(shares.max())) for line, shares in zip(lines, theirs, strict=True))
        data = ("--dataset", write_table(place / "labels.csv"), "--max-drop", 1, "--max-minutes", max_minutes)
        found = run_script("search_ga.py", "--init", weights, *flags, *data, keep=place / "search")
        print(f"{tool}: predict.py gives the tool's class for {same} of {len(lines)}, probabilities within {gap:.1e};")
        print(
            f"the search ships {found['file']}, {found['speedup']:.2f}x as fast, "
            f"from {found['start_top1']:.1f} to {found['file_top1']:.1f}"
        )
