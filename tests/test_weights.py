"""Starting weights: other people's files, and files that must be refused."""

import argparse
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from helpers import Trap, assert_identical, randomise_norms, sample_data
from safetensors.torch import save_file

from lib.checkpoint import load_model
from lib.models import ModelSpec, starting_model, starting_weights
from lib.utils import UserError
from lib.utils.checkpoint_files import write_checkpoint


def start(path, model="lenet5", **spec):
    return starting_model(ModelSpec(model, **spec), sample_data(), starting_weights(str(path), False, model))


@pytest.fixture
def weights():
    return starting_model(ModelSpec("lenet5", seed=5), sample_data()).net.state_dict()


def prefixed(prefix, weights):
    return {prefix + key: tensor for key, tensor in weights.items()}


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.pth", torch.save),
        ("a.th", lambda w, path: torch.save({"state_dict": prefixed("module.", w), "best": np.float64(9.1)}, path)),
        ("a.pth.tar", lambda w, path: torch.save({"model": prefixed("_orig_mod.module.", w)}, path)),
        ("a.PT", lambda w, path: torch.save({"model": w, "args": argparse.Namespace(lr=0.1)}, path)),
        ("old.pth", lambda w, path: torch.save(w, path, _use_new_zipfile_serialization=False)),
        ("a.SAFETENSORS", save_file),
    ],
)
def test_foreign_files_load(weights, name, save):
    save(weights, name)
    model = start(name, mean=[0.1], std=[0.9])
    assert_identical(model.net.state_dict(), weights)
    assert (model.card.mean, model.card.std) == ([0.1], [0.9])


def test_a_file_saved_on_a_gpu_loads(weights, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:7")
        torch.save(weights, "a.pth")
    assert b"cuda:7" in Path("a.pth").read_bytes()
    assert_identical(start("a.pth", mean=[0.1], std=[0.9]).net.state_dict(), weights)


def test_a_hub_model_brings_its_name_and_normalisation_and_gets_a_new_head(monkeypatch, capsys):
    peer = randomise_norms(torchvision.models.resnet18()).eval()
    save_file(peer.state_dict(), "model.safetensors")
    config = {"architecture": "resnet18", "pretrained_cfg": {"mean": [0.1, 0.2, 0.3], "std": [0.5] * 3}}
    Path("config.json").write_text(json.dumps(config))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda repository, name: name)
    model, images = start("hf:owner/name", model=None).eval(), torch.rand(2, 3, 28, 28)
    assert "replaced by a new one for 10 classes" in capsys.readouterr().out
    peer.fc = model.net.fc
    torch.testing.assert_close(model(images), peer((images - torch.tensor([0.1, 0.2, 0.3]).view(3, 1, 1)) / 0.5))


def test_any_other_mismatch_lists_the_keys(weights):
    torch.save({"stray": weights.pop("fc1.bias"), **weights, "conv2.bias": torch.zeros(3)}, "a.pth")
    with pytest.raises(UserError, match=r"missing: fc1.bias; unexpected: stray; of another shape: conv2.bias"):
        start("a.pth", mean=[0.1], std=[0.9])


def test_pickled_code_is_never_run():
    torch.save({"state_dict": Trap()}, "a.pth")
    with pytest.raises(UserError, match="pickled code"):
        start("a.pth")
    assert not Path("sprung").exists()


def test_missing_cut_wrong_and_newer_files_are_explained(weights):
    torch.save(weights, "foreign.pth")
    Path("cut.pt").write_bytes(Path("foreign.pth").read_bytes()[:1000])
    write_checkpoint("last.pt", "training", {})
    write_checkpoint("newer.pt", "model", {"format_version": 99})
    messages = {
        "missing.pt": "does not exist",
        "cut.pt": "damaged",
        "foreign.pth": "not written by netcarve",
        "last.pt": "use the model.pt beside it",
        "newer.pt": "update netcarve",
    }
    for name, message in messages.items():
        with pytest.raises(UserError, match=message):
            load_model(name)
