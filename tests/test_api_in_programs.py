"""The library is safe in the caller's program, whatever its loader, modes and settings."""

import copy
import itertools
import subprocess
import sys
from contextlib import nullcontext
from functools import partial

import onnxruntime
import pytest
import torch
from helpers import ROOT, assert_identical
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lib import api
from lib.api.inputs import model_and_examples
from lib.checkpoint import load_model, save_model
from lib.data import sampling
from lib.layers import apply_masks
from lib.utils import UserError


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4))


def examples(count=128):
    return torch.randn(count, 8, generator=torch.Generator().manual_seed(count))


@pytest.mark.parametrize("wrap", [lambda loader: loader, list, iter])
def test_a_sorted_loader_is_sampled_evenly(wrap):
    classes = torch.arange(4000) // 400
    loader = DataLoader(TensorDataset(classes[:, None].float().expand(-1, 8), classes), batch_size=50)
    _, batches = model_and_examples(mlp(), wrap(loader), 500)
    counts = torch.cat(batches)[:, 0].long().bincount()
    assert counts.sum() == 500
    assert len(counts) == 10
    assert counts.min() > 25  # 50 ± 6.3 each
    assert len(batches[0][:, 0].unique()) > 5


def test_an_endless_iterator_ends(monkeypatch):
    monkeypatch.setattr(sampling, "MOST_STREAMED", 1000)
    assert len(torch.cat(model_and_examples(mlp(), itertools.repeat(examples()), 64)[1])) == 64


class WithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, x, labels=None):
        return self.body(x) if labels is None else nn.functional.cross_entropy(self.body(x), labels)


@pytest.mark.parametrize("batch", [lambda x, y: (x, y), lambda x, y: {"x": x, "labels": y}])
def test_a_loaders_labels_fill_no_optional_parameter(batch):
    net, x = WithLoss(), examples()
    session = onnxruntime.InferenceSession(api.export(net, [batch(x, torch.zeros(128).long())], "out")["onnx"])
    (only_input,) = session.get_inputs()
    torch.testing.assert_close(torch.from_numpy(session.run(None, {only_input.name: x.numpy()})[0]), net(x))


@pytest.mark.parametrize("all_frozen", [False, True])
@pytest.mark.parametrize("call", [api.prune_channels, api.sparsify])
def test_frozen_constants_stay_and_a_frozen_network_is_pruned(call, all_frozen):
    expectation = nn.Linear(4, 1, bias=False).requires_grad_(False)
    expectation.weight.copy_(torch.arange(4.0))
    net = nn.Sequential(*mlp().requires_grad_(not all_frozen), nn.Softmax(1), expectation)
    small = call(net, [examples()])
    assert small[-1].weight.tolist() == [[0, 1, 2, 3]]
    assert sum(p.count_nonzero() for p in small.parameters()) < 0.6 * sum(p.numel() for p in net.parameters())


@pytest.mark.parametrize("call", [api.prune_channels, api.sparsify])
def test_the_callers_modes_change_nothing_and_its_random_state_stays(call):
    results = []
    for mode in (nullcontext, partial(torch.autocast, "cpu"), torch.inference_mode, torch.no_grad):
        with mode():
            net, loader = mlp(), DataLoader(TensorDataset(examples()), 32, shuffle=True)
            state = torch.manual_seed(len(results)).get_state()
            results.append(call(net, loader).state_dict())
        assert torch.get_rng_state().equal(state)
        assert_identical(results[-1], results[0])


def test_a_new_program_imports_no_extra_and_its_float32_precision_is_left_as_it_was():
    program = """
import torch
from lib import api, cli
assert "pillow_heif" not in sys.modules
b = torch.backends
owners = b, b.cudnn, b.cudnn.conv, b.cudnn.rnn, b.cuda.matmul, b.mkldnn, b.mkldnn.matmul, b.mkldnn.conv
net = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.ReLU(), torch.nn.Linear(32, 4))
for owner, value in ((b.cudnn.conv, "ieee"), (b.cuda.matmul, "tf32"), (b.mkldnn.matmul, "bf16"), (b, "tf32")):
    owner.fp32_precision = value
    before = [own.fp32_precision for own in owners]
    api.export(api.prune_channels(net, [torch.randn(64, 8)]), [torch.randn(4, 8)], "OUT", "pt2", overwrite=True)
    assert [own.fp32_precision for own in owners] == before, (owner, before)
"""
    program = f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{program}"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def zeros_after_training(net, optimizer, inputs):
    optimizer = optimizer(net.parameters(), lr=0.01, weight_decay=0.01)
    for _ in range(3):
        optimizer.zero_grad()
        net.train()(inputs).square().mean().backward()
        optimizer.step()
    return [weight == 0 for weight in net.parameters() if weight.ndim > 1]


@pytest.mark.parametrize("optimizer", [partial(torch.optim.SGD, momentum=0.9), torch.optim.AdamW])
def test_zeros_hold_in_the_users_own_loop(optimizer):
    sparse = api.sparsify(mlp(), [examples()], 0.8)
    api.save(sparse, "sparse.pt")
    torch.save(sparse, "whole.pt")
    wanted, before = [weight == 0 for weight in sparse.parameters() if weight.ndim > 1], sparse[0].weight.clone()
    for net in (
        copy.deepcopy(sparse),
        api.load("sparse.pt", mlp()),
        torch.load("whole.pt", weights_only=False),
        sparse,
    ):
        assert_identical(zeros_after_training(net, optimizer, examples()), wanted)
        assert not net[0].weight.equal(before)


def test_a_loaded_models_zeros_hold_too(sample_model):
    model = load_model(sample_model)
    name, weight = next(iter(model.net.named_parameters()))
    apply_masks(model.net, {name: weight > 0})
    save_model(model, "sparse.pt")
    assert zeros_after_training(load_model("sparse.pt"), torch.optim.Adam, model.random_example(4))[0].equal(
        weight == 0
    )


def encoder():
    torch.manual_seed(0)
    return nn.TransformerEncoderLayer(8, 4, 16, dropout=0, batch_first=True)


def test_a_network_with_a_pruned_part_and_a_part_of_a_pruned_network_reload():
    tokens = examples(256).view(64, 4, 8)
    outer = nn.Sequential(encoder(), encoder()).eval()
    outer[1] = api.prune_channels(outer[1], [tokens], max_params="60%", remove=["channels", "heads"])
    api.save(outer, "outer.pt")
    torch.testing.assert_close(api.load("outer.pt", nn.Sequential(encoder(), encoder()))(tokens), outer(tokens))

    wrapper = api.prune_channels(nn.DataParallel(mlp()), [examples()])
    api.save(wrapper.module, "inner.pt")
    assert_identical(api.load("inner.pt", mlp()).state_dict(), wrapper.module.state_dict())


@pytest.mark.parametrize("call", [api.prune_channels, partial(api.sparsify, sparsity=0.9)])
def test_each_call_reports_how_far_the_outputs_move_on_new_examples(call, capsys):
    net, new = mlp(), examples(4096)
    small = call(net, [examples(512)])
    assert small.output_change == pytest.approx(
        ((small(new) - net(new)).square().mean() / net(new).var()).sqrt().item(), rel=0.25
    )
    assert f"the outputs move by {small.output_change:.1%}" in capsys.readouterr().out


@pytest.mark.parametrize("call", [api.prune_channels, api.sparsify])
def test_too_few_examples_are_refused(call):
    with pytest.raises(UserError, match="a repair needs at least"):
        call(mlp(), [examples(2)])
