"""The quantiser's parts, and int8 of the kinds of network that plain min-max ruins."""

import itertools
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from lib.export import Exporter, ExportSpec, export_model
from lib.export.int8.float_layers import costliest_layers, harmful_layers, ranking_effort
from lib.export.int8.quantiser import round_kernels
from lib.export.runtimes import OnnxModel
from lib.models import Card, Classifier
from lib.utils import generator


class Mobile(nn.Module):
    """An inverted residual with an odd width, whose channels differ a thousandfold in size."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 6, 3, padding=1), nn.Hardswish())
        self.expand = nn.Sequential(nn.Conv2d(6, 10, 1), nn.ReLU())
        self.depthwise = nn.Sequential(nn.Conv2d(10, 10, 3, padding=1, groups=10), nn.SiLU())
        self.gate = nn.Sequential(nn.Conv2d(10, 10, 1), nn.Hardsigmoid())
        self.project, self.head = nn.Conv2d(10, 6, 1), nn.Conv2d(6, 4, 8)
        with torch.no_grad():
            self.expand[0].weight[:3] *= 1000
            self.expand[0].bias[:3] *= 1000
            self.depthwise[0].weight[:3] /= 1000

    def forward(self, x):
        x = self.stem(x)
        wide = self.depthwise(self.expand(x))
        return self.head(x + 10 * self.project(wide * self.gate(wide.mean((2, 3), keepdim=True)))).flatten(1)


class Transformer(nn.Module):
    """Its norm has a huge channel, as a trained ViT's has."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Conv2d(3, 32, 4, 4), nn.LayerNorm(32), nn.Linear(128, 4)
        self.mlp = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))
        with torch.no_grad():
            self.norm.weight[0] *= 200
            self.mlp[0].weight[:, 0] /= 200

    def forward(self, x):
        tokens = self.embed(x).flatten(2).mT
        return self.head((tokens + 10 * self.mlp(self.norm(tokens))).flatten(1))


def pictures(count, name):
    return torch.rand(count, 3, 8, 8, generator=generator(name))


@pytest.fixture(scope="module")
def exporters():
    torch.manual_seed(0)
    card = Card("own.py:net", list("abcd"), 8, [0.5] * 3, [0.25] * 3)
    models = {net: Classifier(net(), card).eval().requires_grad_(False) for net in (Mobile, Transformer)}
    return {net: Exporter(model, [pictures(64, "calibration")]) for net, model in models.items()}


def error(runner, model):
    images = pictures(32, "test")
    return float((runner(images) - model(images)).norm() / model(images).norm())


@pytest.mark.parametrize("net", [Mobile, Transformer])
def test_smoothing_and_padding_change_nothing_in_floats_and_int8_survives_huge_channels(net, exporters):
    exporter = exporters[net]
    assert error(OnnxModel(exporter.quantiser.write([]), exporter.model.card), exporter.model) < 1e-5
    for kind in ("int8", "openvino-int8"):
        assert 1e-4 < error(exporter.convert(kind).model, exporter.model) < 0.1


def kernels_of(exporter):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = "fused.onnx", 3
    (content,) = exporter.convert("int8").files.values()
    onnx.checker.check_model(content)
    onnxruntime.InferenceSession(content, options)
    return onnx.load("fused.onnx").graph.node


def test_a_mobile_network_stays_in_integers_from_end_to_end_at_widths_that_are_fast(exporters):
    nodes = kernels_of(exporters[Mobile])
    kinds = Counter(node.op_type for node in nodes)
    assert (kinds["QLinearConv"], kinds["QuantizeLinear"], kinds["DequantizeLinear"]) == (6, 1, 1)
    assert {found.i for node in nodes for found in node.attribute if found.name == "group"} == {1, 16}


def test_a_transformers_products_are_integer_kernels_and_its_layers_have_their_names(exporters):
    kinds = Counter(node.op_type for node in kernels_of(exporters[Transformer]))
    assert (kinds["MatMulIntegerToFloat"], kinds["QGemm"], kinds["MatMul"]) == (2, 1, 0)
    assert [*exporters[Transformer].quantiser.layers] == ["embed", "mlp.0", "mlp.2", "head"]


@pytest.mark.parametrize(("bits", "top"), [(7, 64), (8, 127)])
def test_weights_use_the_bits_that_are_asked_for(bits, top):
    model = Classifier(
        nn.Sequential(nn.Flatten(), nn.Linear(192, 4)), Card("own.py:net", [*"abcd"], 8, [0.0] * 3, [1.0] * 3)
    )
    graph = onnx.load_from_string(Exporter(model, weight_bits=bits).convert("int8").files["model.int8.onnx"]).graph
    arrays = map(onnx.numpy_helper.to_array, graph.initializer)
    assert max(np.abs(array).max() for array in arrays if array.dtype == np.int8) == top


def test_a_kernel_is_rounded_as_closely_as_a_sum_within_a_half_allows():
    kernels = np.random.default_rng(0).uniform(-9, 9, (50, 5))
    for kernel, rounded in zip(kernels, round_kernels(kernels), strict=True):
        ways = np.floor(kernel) + np.array([*itertools.product((0, 1), repeat=5)])
        ways = ways[np.abs((ways - kernel).sum(1)) <= 0.5]
        assert rounded.tolist() == ways[((ways - kernel) ** 2).sum(1).argmin()].tolist()


def test_the_layers_that_stay_in_floats_are_the_costliest():
    costs = dict(zip("abcdefg", [0.01, 0.3, 0.02, 0.05, 0.0, 0.2, 0.04], strict=True))

    def total(layers):
        return sum(costs[layer] for layer in layers)

    assert harmful_layers([*costs], total) == ["b", "f"]
    assert costliest_layers([*costs], total, total, 0.1, 7) == (["b", "f", "d"], pytest.approx(0.07))
    assert costliest_layers([*costs], total, total, 1, 7) == ([], pytest.approx(0.62))
    assert costliest_layers([*costs], total, total, 0.1, 3) == (["a", "b", "e", "f", "g"], pytest.approx(0.07))


def test_ranking_a_large_networks_layers_takes_a_bounded_number_of_passes():
    assert ranking_effort(54, 4_090_000_000) == (54, 16)
    for layers, macs in ((165, 23 * 10**9), (1650, 230 * 10**9)):
        trials, images = ranking_effort(layers, macs)
        assert 16 <= trials < layers
        assert trials * images <= max(64, 5e12 / macs)


def test_a_bound_holds_for_the_file_that_is_written(exporters):
    model, images = exporters[Mobile].model, exporters[Mobile].calibration

    def accuracy(runner):
        return 100 * (1 - error(runner, model))

    bound = (100 - accuracy(exporters[Mobile].convert("int8").model)) / 2
    _, int8 = export_model(model, ["int8"], Path(), images, images, ExportSpec(7, bound, accuracy))
    assert 0 < len(int8.facts["float_layers"]) < 6
    assert {*int8.facts["float_layers"]} < {name for name, _ in model.net.named_modules()}
    lost = 100 - accuracy(OnnxModel("model.int8.onnx", model.card))
    assert lost == pytest.approx(int8.facts["held_out_drop"], abs=1e-3)
    assert lost <= bound
