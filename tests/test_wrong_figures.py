"""Inputs that once gave a wrong figure, or another result than their own library's."""

import copy
import importlib.util
import json
import math
import random
from pathlib import Path

import cpuinfo
import numpy as np
import pytest
import timm
import torch
from helpers import assert_identical, make_folder, picture, predicted_alone, refused, run_here, sample_data
from PIL import Image, ImageOps
from tiny_runs import technique
from torch import nn

from lib import api
from lib.checkpoint import load_model
from lib.classification import evaluate
from lib.data import open_picture
from lib.data.folders import find_pictures
from lib.detection.labels import read_labels
from lib.export import export_model
from lib.models import Card, build, cost_of, resized
from lib.profiling import Stopwatch, TimingSpec, latency
from lib.profiling.no_faster import why_int8_is_no_faster
from lib.pruning import Grid
from lib.utils import UserError

SHORT = ("--limit-train", 256, "--limit-eval", 64, "--batch-size", 32)


def mlp(outputs=4):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, outputs)).eval()


def test_quantised_weights_stay_quantised_and_still_learn(sample_model):
    bits = technique({"start_bits": 4, "target_bits": 4}, quantize_groups=2)
    Path("ds.json").write_text(json.dumps({"compression_training": {"weight_quantization": bits}}))
    run_here(
        "prune.py", "compress", "--init", sample_model, "--deepspeed-config", "ds.json", "--epochs", 0, "--out", "q"
    )
    training = ("train_cifar.py", "--init", "q", *SHORT, "--epochs", 2, "--lr", 0.05, "--val-fraction", 0)
    run_here(*training, "--out", "trained")
    run_here(*training, "--max-steps", 5, "--out", "resumed")
    run_here("train_cifar.py", "--resume", "--out", "resumed", "--max-steps", 99)
    run_here(*training, "--ema", 0.5, "--out", "averaged")
    run_here("prune.py", "oneshot", "--init", "q", *SHORT, "--sparsity", 0.5, "--out", "sparse")
    run_here("prune.py", "channels", "--init", "q", *SHORT, "--epochs", 0, "--out", "narrow")
    for folder in ("trained", "averaged", "sparse", "narrow"):
        weights = [weight for weight in load_model(folder).parameters() if weight.ndim > 1]
        assert max(len(weight.unique()) for weight in weights) <= 2 * 16, folder
    start, trained = (load_model(folder).state_dict() for folder in ("q", "trained"))
    assert any(not start[name].equal(weight) for name, weight in trained.items() if weight.ndim > 1)
    assert_identical(load_model("resumed").state_dict(), trained)


def test_an_error_rate_is_refused_as_a_score():
    net, x = mlp(), torch.randn(200, 8)
    labels = net(x).argmax(1)

    def error_rate(network):
        return 5 + 100 * (network(x).argmax(1) != labels).float().mean()

    with pytest.raises(UserError, match="higher must be better"):
        api.fastest(net, [x], "out", score=error_rate, runtime="pytorch")
    assert not Path("out").exists()


def test_a_scores_noise_counts_as_doubt():
    net, x, noise = mlp(), torch.randn(200, 8), random.Random(0)
    labels = net(x).argmax(1)

    def noisy_accuracy(network):
        return 100 * (network(x).argmax(1) == labels).float().mean() + noise.gauss(0, 3)

    found = api.fastest(net, [x], "out", 1, score=noisy_accuracy, runtime="pytorch")
    assert (found.drop, found.speedup) == (0, 1)
    assert_identical(found.model.state_dict(), net.state_dict())


def test_with_no_score_few_examples_give_a_wide_interval(monkeypatch):
    monkeypatch.setattr(latency, "latencies_ms", lambda models, *_, **__: [cost_of(model).macs for model in models])
    found = api.fastest(mlp(), [torch.randn(50, 8)], "out", 50, runtime="pytorch").result
    assert found["test_images"] == 8
    assert found["drop_high"] - found["drop_low"] > found["drop"] / 2 > 0


@pytest.mark.parametrize("wrong", [lambda x: x, lambda x: 2 * x - 1, lambda x: 255 * x])
def test_inputs_that_are_normalised_otherwise_are_refused(wrong):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 4, 1))
    pictures = (0.45 + 0.225 * torch.randn(32, 3, 8, 8)).clamp(0, 1)
    for _ in range(80):
        net((pictures - 0.45) / 0.225)
    with pytest.raises(UserError, match="normalise them as in training"):
        api.prune_channels(net, [wrong(pictures)])
    assert api.compare(net, net, [wrong(pictures)], check_inputs=False)["change"].item() == 0
    assert api.compare(net, net, [(pictures - 0.45) / 0.225])["change"].item() == 0


class SomeNan(nn.Sequential):
    def forward(self, x):
        return torch.where(x[:, :1] > 99, torch.nan, super().forward(x))


def test_nan_outputs_give_no_good_figure():
    net, x = mlp(), torch.randn(128, 8)
    x[:2, 0] = 100
    (row,) = api.compare(net, SomeNan(*net), x.split(16)).to_dict("records")
    assert all(math.isnan(row[key]) for key in ("change", "largest_difference", "cosine"))
    assert row["agreement"] == pytest.approx(100 * 126 / 128)
    assert evaluate(lambda images: torch.full((len(images), 10), torch.nan), sample_data().test).top1 == 0


@pytest.mark.parametrize("end", [nn.Identity(), nn.Sigmoid(), nn.Flatten(0)])
def test_one_output_agrees_by_its_side_of_the_threshold(end):
    net, x = mlp(1), torch.randn(128, 8)
    net[2].bias.data -= net(x).mean().item()
    flipped = copy.deepcopy(net)
    for parameter in flipped[2].parameters():
        parameter.data *= -1
    assert api.compare(net.append(end), flipped.append(end), [x])["agreement"].item() == 0
    assert api.compare(net, net, [x])["agreement"].item() == 100


def test_a_regression_has_no_agreement():
    net, x = mlp(1), torch.randn(128, 8)
    net[2].bias.data += 50
    assert math.isnan(api.compare(net, net, [x])["agreement"].item())


def timm_model(name, size, **arguments):
    torch.manual_seed(0)
    return build(Card(f"timm:{name}", [*"abc"], size, [0.5] * 3, [0.25] * 3, options={"model_args": arguments})).eval()


@pytest.mark.parametrize("size", [16, 32, 48])
def test_a_smaller_beit_has_timms_own_bias_tables(size):
    model = timm_model("beit_base_patch16_224", 64, depth=1, embed_dim=16, num_heads=2)
    nn.init.normal_(model.net.blocks[0].attn.relative_position_bias_table)
    small = resized(model, size)
    wanted = timm.models.beit.checkpoint_filter_fn(model.net.state_dict(), small.net)
    torch.testing.assert_close(dict(small.net.state_dict()), wanted)


@torch.no_grad()
@pytest.mark.parametrize("pooling", ["avg", "map", "token"])
def test_pooling_weighs_a_merged_token_by_its_size(pooling):
    model = timm_model("test_vit", 64, global_pool=pooling, class_token=pooling == "token")
    grid, images = Grid.find(model, ["tokens"]), torch.rand(2, 3, 64, 64)
    assert grid.blocks.is_pooled == (pooling != "token")
    model.net.pos_embed.zero_()
    images[:, :, :32] = 0.9  # half of the patches are alike
    merging = grid.thinned(copy.deepcopy(model), (80, *grid.largest()[1:]))
    torch.testing.assert_close(merging(images), model(images), atol=1e-5, rtol=1e-4)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("exported"), build(Card("lenet300", [*"abc"], 8, [0.5] * 3, [0.1] * 3))
    export_model(model.eval(), ["onnx"], folder, [model.random_example(3)])
    return folder


@pytest.mark.parametrize("mode", ["L", "RGBA", "CMYK"])
def test_an_uncompressed_tiff_on_its_side_is_turned(mode, exported):
    stored = Image.fromarray(np.random.default_rng(0).integers(0, 255, (20, 30, 3), np.uint8)).convert(mode)
    stored.save("turned.tif", tiffinfo={274: 6})
    stored.transpose(Image.Transpose.ROTATE_270).convert("RGB").save("upright.png")
    assert np.array_equal(open_picture("turned.tif"), ImageOps.exif_transpose(Image.open("upright.png")))
    turned, upright = predicted_alone(exported, "turned.tif", "upright.png")
    assert turned[1:] == upright[1:]


def test_predict_py_reads_the_files_that_netcarve_reads_and_times_them(exported):
    Path("photos").mkdir()
    for name in ("a.png", "noext", "a.jpg?w=500", ".hidden"):
        picture((9, 90, 200)).save(f"photos/{name}", "PNG")
    Path("photos/LICENSE").write_text("no picture")
    assert [line[0] for line in predicted_alone(exported, "photos")] == find_pictures("photos")
    ((line,),) = predicted_alone(exported, "--time", "photos")
    words = line.split()
    assert 0 < float(words[1]) <= float(words[4])
    assert "3 pictures, one at a time on 1 thread" in line


@pytest.mark.parametrize("is_corner", [False, True])
def test_yolo_boxes_by_their_corner_are_refused(is_corner):
    rng = random.Random(0)
    for folder in ("set/images", "set/labels"):
        Path(folder).mkdir(parents=True)
    for number in range(40):
        picture((9, 90, 200), number, (200, 200)).save(f"set/images/{number}.png")
        x, y = (rng.uniform(0, 0.8) + 0.1 * (not is_corner) for _ in range(2))
        Path(f"set/labels/{number}.txt").write_text(f"0 {x} {y} 0.2 0.2")
    if is_corner:
        with pytest.raises(UserError, match="top-left corner"):
            read_labels("set")
    else:
        assert len(read_labels("set")) == 40


def test_a_report_names_no_folder(sample_model, tmp_path):
    out = tmp_path / "client x" / "run"
    command = ("prune.py", "oneshot", *SHORT, "--sparsity", 0.5, "--init", sample_model, "--data-dir", out.parent)
    run_here(*command, "--out", out)
    pages = [(out / "report.html").read_text(encoding="utf-8")]
    (out / "result.json").unlink()
    (out / "model.pt").unlink()
    run_here("prune.py", "oneshot", "--resume", "--out", out)
    pages.append((out / "report.html").read_text(encoding="utf-8"))
    assert "--init run" in pages[0]
    assert "--config &#39;config.yaml&#39;" in pages[1]  # it was quoted, since its folder has a space
    assert not [part for part in (tmp_path.name, tmp_path.parent.name) for page in pages if part in page]


def test_files_are_timed_on_one_thread_whatever_the_process_has(monkeypatch):
    model, threads = build(Card("lenet300", [*"abc"], 8, [0.5], [0.1])).eval(), []
    with latency.on_threads(2):
        stopwatch = Stopwatch(model, TimingSpec(latency_runtime="onnx"))
        stopwatch.reference.register_forward_hook(lambda file, *_: threads.append(file.threads))
        stopwatch.start_ms()
        assert torch.get_num_threads() == 2
    assert {*threads} == {1}
    assert stopwatch.reference.session.get_session_options().intra_op_num_threads == 1


def test_heic_is_an_extra_that_a_refusal_names(monkeypatch):
    make_folder("photos", {"red": 9, "blue": 9})
    for number in range(12):
        Path(f"photos/red/{number}.HEIC").write_bytes(b"unknown without its plug-in")
    monkeypatch.setattr(
        "lib.data.splits.find_spec", lambda name: name != "pillow_heif" and importlib.util.find_spec(name)
    )
    assert "pip install pillow-heif" in refused("train_cifar.py", "--dataset", "photos", "--workers", 0)


@pytest.mark.parametrize(
    ("flags", "is_blamed"), [(["sse2", "avx2"], True), (["sse2", "avx_vnni"], False), (["asimd"], False)]
)
def test_only_a_processor_without_vnni_is_blamed_for_slow_int8(flags, is_blamed, monkeypatch):
    monkeypatch.setattr(cpuinfo, "get_cpu_info", lambda: {"flags": flags})
    assert ("VNNI" in why_int8_is_no_faster("int8", 0)) == is_blamed
