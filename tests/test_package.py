"""Installing with pip, and the launcher."""

import email
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, SMALL_CLASSIFIER, THIN_SPACE, environment, result
from packaging.requirements import Requirement

PIP = (sys.executable, "-m", "pip", "-q", "--disable-pip-version-check")
OFFLINE = ("--no-index", "--no-deps", "--no-build-isolation")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder that a wheel is installed in, as in site-packages."""
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([*PIP, "wheel", *OFFLINE, "-w", folder, ROOT], check=True)
    subprocess.run([*PIP, "install", *OFFLINE, "--target", folder / "site", *folder.glob("*.whl")], check=True)
    return folder / "site"


def run(site, *words):
    env = environment() | {"PYTHONPATH": os.fspath(site)}
    words = [site / "bin/netcarve" if words[0] == "netcarve" else words[0], *words[1:]]
    done = subprocess.run([*map(str, words)], env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def files(site):
    return {path.relative_to(site) for path in (site / "netcarve").rglob("*") if "__pycache__" not in path.parts}


def test_all_lies_in_one_package_that_needs_what_a_checkout_needs(site):
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"bin", "netcarve"}
    assert {path.name for path in ROOT.glob("*.py")} == {path.name for path in site.glob("netcarve/[!_]*.py")}
    needs = email.message_from_bytes(next(site.glob("*.dist-info/METADATA")).read_bytes()).get_all("Requires-Dist")
    listed = (ROOT / "requirements.txt").read_text().split()
    assert {Requirement(line.lower()) for line in needs if "extra ==" not in line} == {
        Requirement(line.lower()) for line in listed
    }


def test_a_git_url_installs_the_same(site):
    git = [
        "git",
        "--git-dir",
        "clone/.git",
        "--work-tree",
        ROOT,
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@invalid",
    ]
    subprocess.run(["git", "init", "-q", "clone"], check=True)
    subprocess.run([*git, "add", ROOT], check=True)
    subprocess.run([*git, "commit", "-q", "--no-gpg-sign", "-m", "The working tree"], check=True)
    subprocess.run(
        [*PIP, "install", *OFFLINE, "--target", "site", f"git+{Path('clone').resolve().as_uri()}"], check=True
    )
    assert files(Path("site")) == files(site)
    assert "profile_model" in run(Path("site").resolve(), "netcarve", "--help")


def test_each_script_runs_by_name_from_another_folder(site, stored, discs):
    few = ("--limit-train", 64, "--limit-eval", 32, "--batch-size", 32, "--epochs", 1, "--calibration-images", 32)
    Path("space.json").write_text(json.dumps(THIN_SPACE))
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node=1")
    run(site, *torchrun, "-m", "netcarve", "train_supernet", *few, "--space", "space.json", "--image-size", 16)
    later = [
        ("search_ga", "--population", 2, "--generations", 0, "--latency-runtime", "pt2"),
        ("prune", "compress", "--init", "runs/search_ga/latest", *few, "--epochs", 0, "--latency-runtime", "pytorch"),
        ("profile_model", "runs/prune/latest", "--seconds", 0.01, "--batches", 1),
        ("train_retinaface", "--init", stored / "detector", "--evaluate", discs, "--limit-eval", 2, "--out", "faces"),
    ]
    lines = [["netcarve", *map(str, words)] for words in later]  # in one process, since each start takes seconds
    run(
        site, sys.executable, "-c", f"import sys, netcarve.__main__ as command\nfor sys.argv in {lines}: command.main()"
    )
    assert result("runs/prune/latest")["weight_bits"] == 8
    assert result("runs/profile_model/latest")["macs"] == result("runs/search_ga/latest")["macs"]
    assert all(Path("runs/search_ga/latest", name).is_file() for name in ("report.html", "predict.py"))
    assert result("faces")["test_images"] == 2


def test_a_copy_of_a_script_runs_with_a_recipe_and_shares_one_lib(site):
    ending = """
    from lib.models import Classifier
    from netcarve.lib.checkpoint import load_model
    from netcarve.lib.models.classifier import Classifier as Same
    from netcarve.lib.training import train
    from lib.training import train as today
    print("one lib:", isinstance(load_model("run"), Classifier) and Same is Classifier and train is today)
"""
    Path("mine.py").write_text((ROOT / "train_cifar.py").read_text() + ending)
    recipe = ("--config", "recipes/cifar10-vgg16.yaml", "--dataset", "sample")
    assert run(site, "netcarve", "mine.py", *recipe, *SMALL_CLASSIFIER, "--out", "run").endswith("one lib: True\n")
    assert Path("runs/mine/latest").resolve() == Path("run").resolve()
