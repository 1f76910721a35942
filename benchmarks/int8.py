"""A Hub model in int8, against NNCF on OpenVINO: python benchmarks/int8.py hf:timm/resnet18.a1_in1k

Both are calibrated on the same training pictures of imagenet-small, and scored on its `val`.
"""

import tempfile
from pathlib import Path

import torch
from common import DATA_DIR, benchmark
from peers import quantise_by_nncf, time_files

from lib import distributed, models
from lib.data import DataSpec, load_data
from lib.export import ExportSpec, export_model, has_vnni
from lib.export.runtimes import OpenVinoModel


@benchmark
@torch.no_grad()
def main(source: str, calibration_images: int = 128, limit_eval: int | None = None) -> None:
    device, weights = distributed.start("cpu"), models.read_weights(source)
    known = {key: weights.facts[key] for key in ("image_size", "crop_fraction", "interpolation", "squash", "classes")}
    data = load_data(DataSpec(str(Path(DATA_DIR, "imagenet-small")), limit_eval=limit_eval, **known), device)
    model, calibration = models.starting_model(models.ModelSpec(), data, weights), data.calibration(calibration_images)
    is_transformer = any(isinstance(module, torch.nn.LayerNorm) for module in model.modules())

    with tempfile.TemporaryDirectory() as folder:
        unbounded = ExportSpec(max_drop=None)  # as the peer is
        exports = export_model(model, ["int8", "openvino-int8"], Path(folder), calibration, calibration, unbounded)
        peer = quantise_by_nncf(Path(folder, "model.xml"), calibration, is_transformer)
        paths = [*(export.path for export in exports), peer]
        times = time_files(paths, [model.card.image_size] * len(paths))
        runners = {export.kind: export.model for export in exports} | {"nncf": OpenVinoModel(peer, model.card)}

    batches = list(data.test.batches(8))
    labels, answers = torch.cat([labels for _, labels in batches]), {}
    print(f"{source}, {len(labels)} pictures, {'with' if has_vnni() else 'no'} VNNI")
    for (name, runner), ms in zip(runners.items(), times, strict=True):
        scores = ""
        if name != "openvino":  # which computes what `onnx` does
            answers[name] = found = torch.cat([runner(images).argmax(1) for images, _ in batches])
            top1, same = ((found == other).double().mean() for other in (labels, answers["onnx"]))
            scores = f"; top-1 {top1:.2%}, {same:.1%} of the answers as in floats"
        print(f"{name}: {ms:.1f} ms, {times[0] / ms:.2f}x onnx, {times[-1] / ms:.2f}x nncf{scores}")
