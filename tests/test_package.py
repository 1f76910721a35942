"""The wheel, and the launcher inside it."""

import email
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from helpers import ROOT, SMALL_CLASSIFIER, environment, result
from packaging.requirements import Requirement


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder that holds the unpacked wheel, as site-packages would."""
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True)
    zipfile.ZipFile(next(folder.glob("*.whl"))).extractall(folder / "site")
    return folder / "site"


def python(site, *words):
    env = environment() | {"PYTHONPATH": os.fspath(site)}
    done = subprocess.run([sys.executable, *map(str, words)], env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_all_lies_in_one_package_that_needs_what_a_checkout_needs(site):
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["netcarve"]
    assert {path.name for path in ROOT.glob("*.py")} == {path.name for path in site.glob("netcarve/[!_]*.py")}
    needs = email.message_from_bytes(next(site.glob("*.dist-info/METADATA")).read_bytes()).get_all("Requires-Dist")
    listed = (ROOT / "requirements.txt").read_text().split()
    assert {Requirement(line.lower()) for line in needs} == {Requirement(line.lower()) for line in listed}


def test_a_script_runs_by_name_with_a_recipe_and_a_copy_shares_one_lib(site):
    recipe = ("--config", "recipes/cifar10-vgg16.yaml", "--dataset", "sample")
    python(site, "-m", "netcarve", "train_cifar", *recipe, *SMALL_CLASSIFIER, "--out", "run")
    python(site, "-m", "netcarve", "prune", "compress", "--init", "run", "--epochs", 0, "--out", "quantised")
    assert result("quantised")["weight_bits"] == 8
    Path("mine.py").write_text(
        "from lib.models import Classifier\n"
        "from netcarve.lib.checkpoint import load_model\n"
        "model = load_model('run')\n"
        "print(isinstance(model, Classifier), sum(p.numel() for p in model.parameters()))\n"
    )
    assert python(site, "-m", "netcarve", "mine.py") == f"True {result('run')['params']}\n"
