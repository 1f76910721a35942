"""lib.api on detectors, segmenters and embeddings, with inputs as people have them."""

import copy
import pickle

import awkward_networks as awkward
import onnxruntime
import pandas as pd
import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from helpers import assert_identical
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lib import api
from lib.api.inputs import model_and_examples
from lib.export import Exporter
from lib.layers import Selections
from lib.profiling import count, latency
from lib.utils import UserError, tensors_in


def case(name):
    torch.manual_seed(0)
    return getattr(awkward, name)()


def macs(net, pictures):
    return count(net, pictures[:1])["macs"]


def run_file(path, pictures):
    return [*map(torch.from_numpy, onnxruntime.InferenceSession(path).run(None, {"input": pictures.float().numpy()}))]


@torch.no_grad()
def assert_reloads(small, fresh, pictures):
    api.save(small, "small.pt")
    for again in (api.load("small.pt", fresh), pickle.loads(pickle.dumps(small))):
        torch.testing.assert_close(tensors_in(again(pictures)), tensors_in(small(pictures)))


def beit_timm():
    return awkward._timm("beit_base_patch16_224", 32, img_size=32, depth=2, embed_dim=64, num_heads=4)


def beit_transformers():
    config = transformers.BeitConfig(**awkward._VIT, image_size=32, patch_size=8, use_relative_position_bias=True)
    return awkward._ready(transformers.BeitForImageClassification(config), awkward._pictures(32))


@pytest.mark.parametrize(
    "build",
    [
        awkward.sam_encoder_timm,
        awkward.videomae_heads,
        awkward.eva02_base_heads,
        awkward.dinov3_timm_heads,
        beit_timm,
        beit_transformers,
    ],
)
def test_heads_go(build):
    torch.manual_seed(0)
    net, batches = build()
    small = api.prune_channels(net, batches, max_macs="90%", remove=["heads"])
    assert macs(small, batches[0]) <= 0.9 * macs(net, batches[0])
    assert_reloads(small, net, batches[0])


@pytest.mark.parametrize(("name", "remove"), [("convnext_v2_timm", None), ("eva02_base_heads", ["channels", "heads"])])
def test_networks_with_norms_across_their_channels_meet_a_budget(name, remove):
    net, batches = case(name)
    small = api.prune_channels(net, batches, max_macs="60%", remove=remove)
    assert macs(small, batches[0]) <= 0.6 * macs(net, batches[0])
    assert_reloads(small, net, batches[0])


def test_a_detector_that_takes_lists_prunes_distils_and_trains_by_its_own_loss():
    net, batches = case("faster_rcnn_lists")
    batches.append(([torch.rand(3, 48, 80), torch.rand(3, 72, 64)],))
    small, pictures = api.prune_channels(net, batches, max_macs="80%"), batches[0][0]
    assert macs(small, pictures) <= 0.8 * macs(net, pictures)
    assert api.distill(small, net, batches, epochs=1).output_change <= small.output_change * 1.001
    table = api.compare(net, small, batches)
    assert table["output"].tolist() == ["output[0].boxes", "output[0].labels", "output[0].scores"]
    targets = [{"boxes": torch.tensor([[8.0, 8, 40, 40]]), "labels": torch.tensor([1])}] * len(pictures)
    sum(small.train()(pictures, targets).values()).backward()
    assert all(weight.grad is not None for weight in small.parameters())


@torch.no_grad()
def test_a_detectors_file_finds_its_boxes():
    net, batches = case("faster_rcnn_export")
    files, picture = api.export(net, batches, "out", ["onnx", "int8"]), torch.rand(1, 3, 64, 64)
    (boxes, labels, scores), (wanted,) = run_file(files["onnx"], picture), net(picture)
    torch.testing.assert_close(scores, wanted["scores"])
    assert len(boxes) == len(labels) > 0
    assert torch.cdist(wanted["boxes"], boxes).amin(1).max() < 0.05
    assert run_file(files["int8"], picture)[2].mean() == pytest.approx(scores.mean().item(), rel=0.1)


def test_a_second_pass_repeats_the_firsts_selections():
    def best_above_zero(x):
        return x[x > 0].topk(2).values

    selections = Selections()
    with selections.recording():
        assert best_above_zero(torch.tensor([3.0, -1, 1, 2])).tolist() == [3, 2]
    with selections.repeating():
        assert best_above_zero(torch.tensor([-5.0, 9, 8, 7])).tolist() == [-5, 7]


@pytest.mark.parametrize("name", ["flattened_by_len", "sam_encoder_timm"])
def test_a_file_takes_any_batch(name):
    net, batches = case(name)
    path = api.export(net, batches, "out")["onnx"]
    torch.testing.assert_close(run_file(path, batches[0][:5])[0], net(batches[0][:5]), atol=1e-4, rtol=1e-4)


def test_files_take_every_size_that_the_batches_have():
    net, batches = case("upscaler_of_mixed_sizes")
    files = api.export(net, batches, "out", ["onnx", "int8"])
    for picture in (*batches, torch.rand(2, 3, 12, 50)):
        torch.testing.assert_close(run_file(files["onnx"], picture)[0], net(picture))
        assert (run_file(files["int8"], picture)[0] - net(picture)).norm() < 0.1 * net(picture).norm()


def test_int8_takes_padding_by_minus_infinity():
    torch.manual_seed(0)
    net = nn.Sequential(awkward._unit(3, 8), timm.layers.pool2d_same.MaxPool2dSame(3, 2), nn.Conv2d(8, 4, 1))
    net, batches = awkward._ready(net, awkward._pictures(16))
    found = run_file(api.export(net, batches, "out", "int8")["int8"], batches[0])[0]
    assert (found - net(batches[0])).norm() < 0.05 * found.norm()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_network_keeps_its_precision(dtype):
    net, batches = case("float16_cnn")
    net, batches = net.to(dtype), [batch.to(dtype) for batch in batches]
    for small in (api.prune_channels(net, batches), api.sparsify(net, batches)):
        assert small(batches[0]).dtype == dtype
    if dtype == torch.float16:
        found = run_file(api.export(net, batches, "out")["onnx"], batches[0])[0]
        torch.testing.assert_close(found, net(batches[0]).float(), atol=5e-3, rtol=0)


FORMS = {
    "a Dataset": lambda x, y: TensorDataset(x, y),
    "pairs with plain labels": lambda x, y: [(picture, 3) for picture in x],
    "one pair": lambda x, y: (x, y),
    "a dict with other keys": lambda x, y: [{"image": x, "label": y, "id": y}],
    "single pictures": lambda x, y: list(x),
    "a detector's loader": lambda x, y: DataLoader(
        TensorDataset(x, y), 4, collate_fn=lambda b: tuple(zip(*b, strict=True))
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_the_inputs_gives_the_same_examples(form):
    net, batches = case("float16_cnn")
    pictures = torch.cat(batches).float()
    other = copy.deepcopy(net.float())
    other[-1].weight.data *= 2
    wanted = api.compare(net, other, [pictures])
    pd.testing.assert_frame_equal(api.compare(net, other, FORMS[form](pictures, torch.arange(16))), wanted, rtol=1e-4)


def test_a_vits_labels_are_no_mask():
    net, loader = case("timm_vit_with_a_labelled_loader")
    pictures = loader.dataset.tensors[0]
    assert macs(api.prune_channels(net, loader, max_macs="60%"), pictures) <= 0.6 * macs(net, pictures)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: [(255 * x.sigmoid()).byte()], r"fails on a batch of \[8, 3, 32, 32\] of uint8"),
        (lambda x: [x.index_fill(0, torch.tensor(2), torch.nan)], "NaN"),
        (lambda x: ["a.jpg"], "with no tensor"),
        (lambda x: 3, "give a list"),
    ],
)
def test_bad_inputs_get_one_line(spoil, message):
    net, batches = case("flattened_by_len")
    with pytest.raises(UserError, match=message):
        api.prune_channels(net, spoil(batches[0]))


def test_compiled_modules_are_pruned_as_plain_ones():
    net, batches = case("flattened_by_len")
    wanted = api.prune_channels(net, batches).state_dict()
    assert_identical(api.prune_channels(torch.compile(net), batches).state_dict(), wanted)
    net.body = torch.compile(net.body)
    assert_identical(api.prune_channels(net, batches).state_dict(), wanted)


def test_a_width_that_only_an_exporter_reads_follows():
    net, batches = case("split_in_halves_for_export")
    small = api.prune_channels(net, batches, max_macs="60%")
    wanted, small.for_export = small(batches[0]), True
    assert small.each < 32
    assert small(batches[0]).equal(wanted)


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_vit"])
def test_timm_gives_a_pruned_network_a_new_head(name):
    torch.manual_seed(0)
    net, batches = awkward._timm(name, 32, **({"img_size": 32} if "vit" in name else {}))
    small = api.prune_channels(
        net, batches, max_params="15%" if name == "test_resnet" else "50%", remove=["channels", "heads"]
    )
    assert (small.num_features < net.num_features) == ("vit" not in name)
    small.reset_classifier(7)
    assert small(batches[0]).shape == (8, 7)


def test_save_pretrained_reloads_or_refuses():
    net, batches = case("transformers_save_pretrained")
    with pytest.raises(UserError, match=r"use api\.save"):
        api.prune_channels(net, batches).save_pretrained("pruned")
    (sparse := api.sparsify(net, batches)).save_pretrained("sparse")
    again = type(net).from_pretrained("sparse")
    torch.testing.assert_close(again(batches[0]).logits, sparse(batches[0]).logits)


def test_compare_gives_the_closed_form():
    torch.manual_seed(0)
    net, x = nn.Linear(4, 3), torch.randn(40, 4)
    (other := copy.deepcopy(net)).bias.data += torch.tensor([0.5, 0, 0])
    (row,) = api.compare(net, other, x.split(7)).to_dict("records")
    assert row["change"] == pytest.approx(0.5 / 3**0.5 / net(x).std(correction=0).item())
    assert row["largest_difference"] == pytest.approx(0.5)
    assert row["agreement"] == pytest.approx(100 * (net(x).argmax(1) == other(x).argmax(1)).float().mean().item())
    assert row["cosine"] == pytest.approx(F.cosine_similarity(net(x), other(x)).mean().item())


def smooth_pictures(count, side=64):
    return F.interpolate(torch.randn(count, 3, 3, 3), side, mode="bicubic")


def dense_network(*ends):
    """Its outputs are smooth, so that a smaller picture serves."""
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 48, 1), nn.Tanh(), nn.Conv2d(48, 48, 1), nn.Tanh(), nn.Conv2d(48, 4, 1)
    return nn.Sequential(*layers, *ends).eval()


def test_distilling_brings_the_outputs_nearer_on_new_pictures():
    net, pictures, new = dense_network(), smooth_pictures(80, 8), smooth_pictures(32, 8)
    (small := copy.deepcopy(net))[2].weight.data *= 0.7
    before = copy.deepcopy(small.state_dict())
    taught = api.distill(small, net, [pictures], epochs=20, lr=0.002)
    assert (taught(new) - net(new)).norm() < 0.5 * (small(new) - net(new)).norm()
    assert_identical(small.state_dict(), before)
    with pytest.raises(UserError, match="same shapes"):
        api.distill(dense_network(nn.AvgPool2d(2)), net, [pictures])


@torch.no_grad()
def test_the_fastest_segmenter_keeps_its_bound_and_takes_the_originals_pictures(monkeypatch):
    monkeypatch.setattr(latency, "latencies_ms", lambda models, batches, *_, **__: [batch.numel() for batch in batches])
    net, new = dense_network(), smooth_pictures(32)
    found = api.fastest(net, smooth_pictures(64).split(8), "out", 1, runtime="onnx", remove="resolution")
    assert found.speedup == pytest.approx((64 / found.image_size) ** 2)
    assert found.image_size < 64
    error = 100 * (found.model(new) - net(new)).square().mean() / net(new).var()
    assert error < 1
    assert found.drop == pytest.approx(error.item(), rel=0.5)
    shrunk = F.interpolate(new, found.image_size, mode="bicubic", antialias=True)
    torch.testing.assert_close(run_file(found.file, shrunk)[0], nn.Sequential(*found.model)(shrunk))
    assert found.candidates["winner"].sum() == 1
    assert_reloads(found.model, net, new)
    torch.testing.assert_close(api.load("out", net)(new), found.model(new))


@torch.no_grad()
def test_plain_int8_wins_if_the_users_score_allows_it(monkeypatch):
    int8_files, convert = [], Exporter.convert

    def noting(exporter, kind, layers=None, *more):
        converted = convert(exporter, kind, layers, *more)
        if kind == "int8" and (layers is None or len(layers) == len(exporter.quantiser.layers)):
            int8_files.append(converted.model)
        return converted

    def score(network):
        error = (network(pictures) - wanted).norm() / wanted.norm()
        return 100 if error < 1e-4 else 99.1 if error < 0.05 else 50

    monkeypatch.setattr(Exporter, "convert", noting)
    monkeypatch.setattr(latency, "latencies_ms", lambda models, *_, **__: [2 - (own in int8_files) for own in models])
    net, pictures = dense_network(), smooth_pictures(32)
    wanted = net(pictures)
    found = api.fastest(net, [pictures], "out", 1, score=score, remove="tokens")
    assert (found.file.name, found.speedup, found.drop) == ("model.int8.onnx", 2, pytest.approx(0.9))
    assert found.result["verdict"] == "unconfirmed"  # the score has chosen the file


@torch.no_grad()
def test_a_score_judges_sizes_whose_grids_differ(monkeypatch):
    monkeypatch.setattr(latency, "latencies_ms", lambda models, batches, *_, **__: [batch.numel() for batch in batches])
    net, pictures, grids = dense_network(nn.AvgPool2d(8)), smooth_pictures(32), []
    wanted = net(pictures).mean((2, 3))

    def score(network):
        grids.append((found := network(pictures)).shape[-1])
        return 100 - 100 * (found.mean((2, 3)) - wanted).norm() / wanted.norm() - 10 * (grids[-1] < 5)

    found = api.fastest(net, [pictures], "out", 5, score=score, runtime="pytorch", evaluations=2)
    assert len(grids) < 30
    assert found.image_size == 40
    assert found.drop == pytest.approx(100 - score(found.model).item(), abs=1e-3)
    assert found.drop <= 5
    with pytest.raises(UserError, match="same units"):
        api.fastest(net, [pictures], "other", 1, score=lambda network: 0.9)


class Joined(nn.Conv2d):
    """As a YOLO's last layer: an objectness, boxes in pixels, and the classes' probabilities."""

    def forward(self, pictures):
        sure, boxes, classes = super().forward(pictures).split([1, 4, 3], 1)
        return torch.cat([sure.sigmoid(), 100 * boxes, classes.softmax(1)], 1)


def test_probabilities_that_are_joined_to_boxes_count_on_their_own():
    pictures = torch.randn(8, 3, 8, 8)
    model, _ = model_and_examples(Joined(3, 8, 1), [pictures], 8)
    outputs = model(pictures).detach()
    confused = torch.cat([outputs[:, :5], outputs[:, 5:].roll(1, 1)], 1)
    assert model.divergence(confused, outputs) > 0.5
