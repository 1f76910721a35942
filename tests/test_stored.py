"""Files that a released format wrote still open, whole."""

import shutil
import zipfile
from pathlib import Path

import pytest
import torch
import yaml
from helpers import ROOT, in_process, last_state, make_discs, result, run_script, stored_outputs

from lib.checkpoint import load_model
from lib.layers import masks_of
from lib.utils import UserError, owner_of
from lib.utils.checkpoint_files import FORMAT_VERSION

ARCHIVES = {version: ROOT / f"tests/stored/format-{version}.zip" for version in range(1, FORMAT_VERSION + 1)}


def runs_of(archive):
    names = zipfile.ZipFile(archive).namelist()
    return [name.removesuffix("/last.pt") for name in names if name.endswith("/last.pt") and name.count("/") == 1]


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folders = {version: tmp_path_factory.mktemp("released") for version in ARCHIVES}
    for version, folder in folders.items():
        zipfile.ZipFile(ARCHIVES[version]).extractall(folder)
    return folders


def test_a_stored_transformer_with_fewer_heads_and_blocks_gives_its_outputs(unpacked):
    wanted = torch.load(unpacked[2] / "outputs.pt")["vit"]
    torch.testing.assert_close(stored_outputs(unpacked[2] / "vit"), wanted, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("version", "name"), [(n, name) for n, path in ARCHIVES.items() for name in runs_of(path)])
def test_a_stored_model_gives_its_outputs_and_its_run_resumes(version, name, unpacked):
    released = unpacked[version]
    # A rounded activation may fall on the next level on another processor.
    close = {"rtol": 1e-3, "atol": 0.05 if name == "compress" else 1e-3}
    wanted, before = torch.load(released / "outputs.pt")[name], result(released / name)
    torch.testing.assert_close(stored_outputs(released / name), wanted, **close)
    masks = masks_of(load_model(released / name).net).values()
    assert sum(int(mask.sum()) for mask in masks) == before.get("mask_kept", 0)

    shutil.copytree(released, ".", dirs_exist_ok=True)
    if name == "detector":
        make_discs(Path("discs"))
        make_discs(Path("other-discs"), seed=1)
    command = yaml.safe_load(Path(name, "config.yaml").read_text()).get("command")
    after = in_process(owner_of(Path(name)), *filter(None, [command]), "--resume", "--out", name)
    assert before.keys() - {"warnings"} <= after.keys()
    assert after["train_seconds"] == before["train_seconds"]  # so nothing was trained again
    torch.testing.assert_close(stored_outputs(name), wanted, **close)


def test_a_refused_resume_leaves_the_settings_as_they_were(stored):
    shutil.copytree(stored, ".", dirs_exist_ok=True)
    with pytest.raises(UserError, match="another --lr"):
        in_process("search_ga.py", "--resume", "--out", "transfer", "--lr", 0.5)
    assert Path("transfer/config.yaml").read_text() == (stored / "transfer/config.yaml").read_text()


def test_a_stored_run_trains_on(stored):
    shutil.copytree(stored / "classifier", "run")
    done = run_script("train_cifar.py", "--resume", "--out", "run", "--epochs", 2)
    assert "resuming at step 4" in done.stdout
    assert last_state("run")["position"]["step"] == 8
