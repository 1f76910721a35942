"""Networks that users bring: unusual layers, attention, timm and transformers, in the scripts and in lib.api."""

import copy
import json
from functools import partial
from pathlib import Path

import networks
import onnxruntime
import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
import zoo_networks
from helpers import (
    ROOT,
    assert_identical,
    code_blocks,
    in_process,
    make_folder,
    picture,
    prune,
    refused,
    run_here,
    table,
)
from tiny_runs import technique
from torch import nn
from torchvision.models import mobilenetv3
from torchvision.models.swin_transformer import ShiftedWindowAttention

from lib import api
from lib.checkpoint import load_model
from lib.layers import LAYERS, LayerKind
from lib.layers.attention import open_attention
from lib.models import AnyModule
from lib.profiling import count
from lib.pruning.structured.costs import CostFormula
from lib.pruning.structured.groups import find_parts
from lib.pruning.structured.surgery import pack_channels
from lib.training import OptimizerSpec, build_optimizer
from lib.utils import UserError, load_function

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
train = partial(in_process, "train_cifar.py")
FEW = ("--limit-train", 64, "--limit-eval", 32, "--batch-size", 32)
CUT = ("--calibration-images", 32, "--pretrain-epochs", 0)
SMALL = (
    "U-Net",
    "squeezenet1_1",
    "VisionTransformer",
    "transformers:dinov2",
)


def own(name):
    return f"{ROOT}/tests/networks.py:{name}"


@pytest.mark.parametrize("name", [*zoo_networks.OWN.split(), *SMALL])
def test_a_network_meets_its_budget_equals_its_masked_original_trains_and_reloads(name):
    row = zoo_networks.check(name, export=name == "Attention")
    assert 0.5 < row["macs"] <= 0.6
    assert row["from_masked"] < 1e-4 < 1e-2 < row["from_original"]
    assert row["trained"] > 0.8
    assert row["from_reloaded"] < 1e-6


@pytest.mark.parametrize(
    "name", ["small_swin", "AuxiliarySum", "Keyed", "weight_norm_old", "weight_norm_new", "grouped"]
)
def test_the_scripts_train_it_prune_it_and_train_on(name):
    train("--model", own(name), *FEW, "--epochs", 1, "--lr", 0.01, "--out", "dense")
    found = prune("channels", "--model", own(name), "--init", "dense", *FEW, *CUT, "--max-macs", "60%", "--epochs", 1)
    assert found["macs"] <= 0.6 * found["start_macs"]
    assert train("--model", own(name), "--init", "run", *FEW, "--epochs", 1, "--out", "on")["macs"] == found["macs"]


@pytest.mark.parametrize(
    "name", ["Rows", "transposed", "Attention", "Recurrent", "tied", "small_swin", "weight_norm_new"]
)
def test_the_reported_sparsity_is_the_true_one(name):
    found = prune("oneshot", "--model", own(name), *FEW, *CUT, "--sparsity", 0.8)
    fresh = load_function(own(name))(in_channels=1, num_classes=10, **({"image_size": 28} if name == "Rows" else {}))
    weights = [p for key, p in load_model("run", fresh).named_parameters() if p.ndim > 1 and "bias_table" not in key]
    true = sum(int((weight == 0).sum()) for weight in weights) / sum(weight.numel() for weight in weights)
    assert found["sparsity"] == pytest.approx(true) == pytest.approx(0.8, abs=0.002)
    assert found["empty_layers"] == 0


def test_an_lstm_and_a_bare_matrix_are_counted():
    in_process("profile_model.py", own("Recurrent"), "--dataset", "sample", "--limit-eval", 8, "--seconds", 0.01)
    assert {row["layer"]: int(row["macs"]) for row in table("run/layers.csv")}["lstm"] == 7 * 4 * 32 * 64 == 57344

    class Bare(nn.Module):
        def __init__(self):
            super().__init__()
            self.matrix, self.position = nn.Parameter(torch.eye(4)), nn.Parameter(torch.zeros(5, 4))

        def forward(self, x):
            return (x + self.position) @ self.matrix.T

    found = count(Bare(), torch.ones(1, 5, 4))
    assert [found[key] for key in ("macs", "prunable_params", "sparsity", "effective_macs")] == [80, 16, 0.75, 20]


def test_whatever_stays_whole_is_named_with_what_keeps_it():
    found = prune("channels", "--model", own("Recurrent"), *FEW, *CUT, "--max-macs", "60%", "--epochs", 0)
    assert found["left_whole"] == ["body.2.0", "lstm"]
    assert all("LSTM" in reason for reason in found["left_whole_reasons"].values())
    norm = nn.LayerNorm(8, elementwise_affine=False)
    with pytest.raises(UserError, match=r"those of 0 stay whole, since `layer_norm` in 1 \(LayerNorm\)"):
        api.prune_channels(nn.Sequential(nn.Linear(4, 8), norm, nn.Linear(8, 2)), [torch.rand(8, 4)])


def test_the_head_is_the_layer_that_makes_the_logits():
    train("--model", own("Auxiliary"), *FEW, "--epochs", 0, "--out", "start")
    train("--model", own("Auxiliary"), *FEW, "--epochs", 1, "--init", "start", "--freeze-backbone", "--val-fraction", 0)
    before, after = (load_model(run, networks.Auxiliary(1, 10)).net.state_dict() for run in ("start", "run"))
    assert [key for key in before if not torch.equal(before[key], after[key])] == ["late.1.2.weight", "late.1.2.bias"]


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("need_weights", [True, False])
@pytest.mark.parametrize("kdim", [None, 5])
def test_opened_attention_is_pytorchs(batch_first, need_weights, kdim):
    theirs = nn.MultiheadAttention(12, 3, batch_first=batch_first, kdim=kdim, vdim=kdim)
    nn.init.normal_(theirs.in_proj_bias)
    open_attention(ours := copy.deepcopy(theirs))
    query, key = (torch.randn(2, n, size).transpose(0, int(not batch_first)) for n, size in ((4, 12), (6, kdim or 12)))
    masks = {"attn_mask": torch.randn(6, 4, 6), "key_padding_mask": torch.randn(2, 6), "need_weights": need_weights}
    torch.testing.assert_close(ours(query, key, key, **masks), theirs(query, key, key, **masks))
    if kdim is None:
        masks = {"attn_mask": torch.ones(4, 4).triu(1).bool(), "need_weights": need_weights}
        torch.testing.assert_close(ours(query, query, query, **masks), theirs(query, query, query, **masks))


@pytest.mark.parametrize(("shift", "sides"), [(0, (8, 8)), (2, (8, 12)), (2, (7, 10)), (2, (3, 9))])
def test_opened_window_attention_is_torchvisions(shift, sides):
    theirs, x = ShiftedWindowAttention(12, [4, 4], [shift] * 2, 3), torch.randn(2, *sides, 12)
    nn.init.normal_(theirs.relative_position_bias_table)
    open_attention(ours := copy.deepcopy(theirs))
    torch.testing.assert_close(ours(x), theirs(x))


@torch.no_grad()
def test_a_removed_head_and_block_are_as_if_their_last_weights_were_zero():
    torch.manual_seed(0)
    net, x = (
        timm.models.VisionTransformer(16, 4, num_classes=5, embed_dim=24, depth=2, num_heads=3).eval(),
        torch.randn(2, 3, 16, 16),
    )
    for weight in net.parameters():
        weight.normal_(std=0.3)
    model = AnyModule(net, x)
    parts, _ = find_parts(model)
    kept = {"blocks.0": torch.tensor([False]), "blocks.1.attn.qkv": torch.tensor([True, False, True])}
    packed = pack_channels(model, parts, kept)
    for layer in (net.blocks[0].attn.proj, net.blocks[0].mlp.fc2):
        layer.weight.zero_(), layer.bias.zero_()
    net.blocks[1].attn.proj.weight[:, 8:16] = 0
    torch.testing.assert_close(packed(x), net(x))
    assert packed.net.blocks[1].attn.num_heads == 2
    widths = torch.tensor([int(kept[part.name].sum()) if part.name in kept else part.size for part in parts])
    assert {key: int(cost) for key, cost in CostFormula(model, parts)(widths).items()}.items() <= count(
        packed, x[:1]
    ).items()


def test_the_heads_of_pytorchs_own_attention_are_ranked_and_refitted():
    torch.manual_seed(0)
    net, batches = (
        nn.TransformerEncoderLayer(16, 4, 8, 0.0, batch_first=True, norm_first=True).eval(),
        [torch.randn(64, 5, 16)],
    )
    net.self_attn.out_proj.weight.data[:, 8:12] *= 0.01
    net.self_attn.in_proj_bias.data[40:44] = 100  # so the third head adds a constant, which the refit must take up
    small = api.prune_channels(net, batches, "85%", remove="heads")
    assert (type(net.self_attn), small.self_attn.num_heads) == (nn.MultiheadAttention, 3)
    assert (small(batches[0]) - net(batches[0])).abs().max() < 0.03


def test_remove_chooses_the_kinds_and_a_latency_budget_prefers_blocks(monkeypatch):
    flags = ("channels", "--model", "resnet20", "--image-size", 8, *FEW, *CUT, "--epochs", 0)
    found = prune(*flags, "--max-macs", "70%", "--remove", "blocks")
    assert len(found["removed_blocks"]) == 3
    assert {row["channels"] for row in table("run/widths.csv")} == {"0", "10", "16", "32", "64"}

    def mostly_overhead(models, *_, **__):
        return [
            count(m, m.example())["macs"] / 1e7 + sum(isinstance(x, nn.Conv2d) for x in m.modules()) for m in models
        ]

    monkeypatch.setattr("lib.profiling.latency.latencies_ms", mostly_overhead)
    assert len(prune(*flags, "--max-latency-ms", "63%")["removed_blocks"]) == 4
    assert "raise --max-latency-ms" in refused("prune.py", *flags, "--max-latency-ms", "60%", "--remove", "channels")


def test_rankings_serve_another_budget_but_not_other_images(lenet_run):
    flags = ("channels", "--init", lenet_run, *FEW, *CUT, "--epochs", 0, "--out")
    said = [
        run_here("prune.py", *flags, *more).stdout
        for more in (("a",), ("b", "--max-macs", "30%"), ("c", "--calibration-images", 16))
    ]
    assert ["the rankings are those of" in text for text in said] == [False, True, False]


def test_an_importance_from_a_file_decides_what_goes(lenet_run):
    Path("score.py").write_text(
        "import torch\nlast = lambda at: [torch.arange(g.size) / g.size for g in at.groups]\nnone = lambda at: []"
    )
    flags = ("channels", "--init", lenet_run, *FEW, *CUT, "--epochs", 0, "--repair", "none", "--importance")
    prune(*flags, "score.py:last")
    old, new = (load_model(run).net.conv1.weight for run in (lenet_run, "run"))
    assert len(new) < len(old)
    assert_identical(new, old[-len(new) :])
    assert "a tensor of scores for each" in refused("prune.py", *flags, "score.py:none")


def test_with_validation_data_fine_tuning_never_ends_worse_than_it_began(lenet_run):
    flags = ("--init", lenet_run, "--limit-train", 256, "--limit-eval", 200, "--val-fraction", 0.1, *CUT)
    found = prune("channels", *flags, "--max-macs", "80%", "--optimizer", "adam", "--lr", 0.3, "--epochs", 1)
    assert (found["epoch"], found["top1"]) == (0, found["pruned_top1"])


def test_embeddings_and_norms_get_no_weight_decay():
    net = timm.models.VisionTransformer(16, 4, embed_dim=8, depth=1, num_heads=2, init_values=1.0)
    groups = build_optimizer(net, OptimizerSpec("adamw", weight_decay=0.1)).param_groups
    decayed = {id(parameter) for group in groups if group["weight_decay"] for parameter in group["params"]}
    assert decayed == {id(layer.weight) for layer in net.modules() if isinstance(layer, nn.Linear | nn.Conv2d)}


def saved(kind, net_class, **settings):
    """A folder as transformers saves a model, with an image processor."""
    sizes = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3, "image_size": 16, "patch_size": 4}
    net = net_class.from_config(
        transformers.AutoConfig.for_model(kind, initializer_range=0.3, **sizes, **settings)
    ).eval()
    net.save_pretrained("published")
    (processor := transformers.ViTImageProcessor(size={"height": 16, "width": 16})).save_pretrained("published")
    make_folder("photos", {"blue": 8, "red": 8})
    return net, processor


def test_a_transformers_classifier_answers_as_at_home_and_reloads_alone_once_pruned():
    labels = {"id2label": {0: "red", 1: "blue"}, "intermediate_size": 48}
    net, processor = saved("vit", transformers.AutoModelForImageClassification, **labels)
    picture((200, 90, 0)).save("one.png")
    found = train("--init", "published", "--predict", "one.png", "--out", "said")
    wanted = net(**processor(picture((200, 90, 0)), return_tensors="pt")).logits.softmax(1).max(1)
    assert found["predictions"][0]["class"] == labels["id2label"][int(wanted.indices)]
    assert (found["predictions"][0]["probability"], "warnings" in found) == (
        pytest.approx(wanted.values.item(), abs=0.01),
        False,
    )

    flags = (
        "--init",
        "published",
        "--dataset",
        "photos",
        "--workers",
        0,
        "--epochs",
        1,
        "--image-size",
        24,
        "--out",
        "run",
    )
    prune("channels", *flags)
    Path("published/config.json").unlink()
    model, found = load_model("run"), json.loads(Path("run/result.json").read_text())
    assert count(model, model.example())["macs"] == found["macs"] <= found["start_macs"] / 2


@pytest.mark.parametrize("kind", ["dinov2", "vit_mae"])
def test_a_backbone_gets_a_head(kind):
    net, _ = saved(
        kind, transformers.AutoModel, **({"mask_ratio": 0.0, "intermediate_size": 48} if kind == "vit_mae" else {})
    )
    flags = ("--dataset", "photos", "--workers", 0, "--freeze-backbone", "--epochs", 5, "--lr", 0.05)
    assert train("--init", "published", *flags)["top1"] == 100
    assert_identical(next(load_model("run").parameters()), next(net.parameters()))


def test_no_remote_code_is_run():
    Path("published").mkdir()
    Path("published/mine.py").write_text("open('sprung', 'w')")
    Path("published/config.json").write_text(
        json.dumps({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}})
    )
    assert "remote code is never run" in refused("train_cifar.py", "--init", "published")
    assert not Path("sprung").exists()


def test_a_timm_model_trains_by_name_and_at_another_size_from_its_folder():
    train("--model", "timm:test_vit", "--image-size", 32, *FEW, "--epochs", 1, "--lr", 0.01)
    assert type(load_model("run").net) is timm.models.VisionTransformer
    timm.models._hub.save_for_hf(
        net := timm.create_model("test_vit", num_classes=0), "published", safe_serialization=True
    )
    train("--init", "published", "--image-size", 32, *FEW, "--epochs", 0)
    assert_identical(load_model("run").net.blocks.state_dict(), net.blocks.state_dict())
    assert "did you mean" in refused("train_cifar.py", "--model", "timm:resnet18x")


@pytest.mark.parametrize("shape", [("3", "16", "24"), ("3x16x24",), ("1", "3", "16", "24")])
def test_any_network_is_profiled_at_its_input_shape(shape):
    Path("dense.py").write_text("from torch import nn\nnet = lambda: nn.Conv2d(3, 5, 3, padding=1)")
    exports = ("--export", "onnx") * (len(shape) == 3)
    found = in_process("profile_model.py", "dense.py:net", "--input-shape", *shape, "--seconds", 0.01, *exports)
    assert (found["macs"], len(found["exports"])) == (16 * 24 * 27 * 5, len(exports) // 2)


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.out = nn.Linear(4, 32), nn.Linear(3, 32), nn.Linear(32, 2)

    def forward(self, a, b, twice=False):
        y = self.out((self.left(a) + self.right(b)).relu()) * (1 + twice)
        return {"y": y, "more": [y.sum(1), None]}


@pytest.mark.parametrize("form", [lambda a, b: (a, b, True), lambda a, b: {"b": b, "a": a, "twice": True}])
def test_the_library_takes_any_inputs_and_outputs_and_leaves_the_network_alone(form):
    torch.manual_seed(0)
    net, a, b = TwoInputs().requires_grad_(False), torch.randn(256, 4), torch.randn(256, 3)
    before, batches = (
        copy.deepcopy(net.state_dict()),
        [form(*pair) for pair in zip(a.split(64), b.split(64), strict=True)],
    )
    small, sparse = api.prune_channels(net, batches, "50%"), api.sparsify(net, batches, 0.5)
    assert_identical(net.state_dict(), before)
    assert (type(small), small.out.in_features, small.training, small.out.weight.requires_grad) == (
        TwoInputs,
        16,
        True,
        False,
    )
    assert sum(int((weight == 0).sum()) for weight in sparse.parameters()) == 32 * 9 // 2
    for pruned in (small, sparse):
        assert F.mse_loss(pruned(a, b)["y"], net(a, b)["y"]) < 0.1 * net(a, b)["y"].var()
    assert api.profile(small, batches[0]).set_index("layer")["macs"].to_dict() == {
        "(model)": 0,
        "left": 64,
        "right": 48,
        "out": 32,
    }

    session = onnxruntime.InferenceSession(api.export(small, batches, "out")["onnx"])
    feed = {value.name: (a if value.shape[1] == 4 else b)[:5].numpy() for value in session.get_inputs()}
    torch.testing.assert_close(torch.from_numpy(session.run(None, feed)[0]), small(a[:5], b[:5], True)["y"])
    api.save(again := api.prune_channels(small, batches, "50%"), "twice.pt")
    assert_identical(api.load("twice.pt", TwoInputs()).state_dict(), again.state_dict())


def test_a_users_layer_type_joins_the_table(monkeypatch):
    class Mixer(nn.Module):
        def __init__(self, inputs, outputs):
            super().__init__()
            self.inputs, self.outputs, self.table = inputs, outputs, nn.Parameter(torch.randn(inputs, outputs))

        def forward(self, x):
            return (x[:, :, None] * self.table).sum(1)

    kind = LayerKind("table", lambda *_: 1, 1, {"table": 1}, {"table": 0}, "outputs", "inputs")
    monkeypatch.setitem(LAYERS, Mixer, kind)
    small = api.prune_channels(nn.Sequential(Mixer(4, 16), nn.ReLU(), Mixer(16, 2)), [torch.randn(64, 4)], 48)
    assert (small[0].table.shape, small[2].inputs, count(small, torch.ones(1, 4))["macs"]) == ((4, 8), 8, 48)


def test_the_librarys_page_runs(monkeypatch):
    """On smaller pictures, and with six of MobileNetV3's fifteen blocks."""
    blocks, width = mobilenetv3._mobilenet_v3_conf("mobilenet_v3_large", dilated=True)
    fewer = [blocks[place] for place in (0, 1, 3, 6, 10, 12)], width
    monkeypatch.setattr(mobilenetv3, "_mobilenet_v3_conf", lambda *_, **__: fewer)
    example = code_blocks("docs/library.md", "python")[0]
    exec(example.replace("128, 128", "32, 32"), names := {})
    assert names["after"] <= names["before"] / 2
    assert {path.name for path in Path("out").iterdir()} == {
        "model.onnx",
        "model.int8.onnx",
        "predict.py",
        "exports.json",
    }


@pytest.mark.parametrize("name", ["Recurrent", "transposed", "Attention"])
def test_compress_reaches_every_layer_of_the_table(name):
    rules = {"sparse_pruning": technique({"dense_ratio": 0.5}), "activation_quantization": technique({"bits": 8})}
    rules["weight_quantization"] = technique({"start_bits": 4, "target_bits": 4})
    Path("ds.json").write_text(json.dumps({"compression_training": rules}))
    prune("compress", "--model", own(name), *FEW, *CUT, "--deepspeed-config", "ds.json", "--epochs", 0)
    model = load_model("run", load_function(own(name))(in_channels=1, num_classes=10))
    for weight in (weight for weight in model.parameters() if weight.ndim > 1):
        assert len(weight.unique()) <= 16
        assert (weight == 0).float().mean() >= 0.49
