"""The fixtures that all test files share."""

import gc
import os
import zipfile
from pathlib import Path

import pytest
import shortcuts
from helpers import ROOT, SMALL_SUPERNET, make_discs, run_here
from huggingface_hub import hf_hub_download
from hypothesis import settings
from own_models import make_user

from lib.runs import resuming
from lib.utils import end_progress
from lib.utils.logger import log_to, warnings_so_far

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
shortcuts.take()


@pytest.fixture(autouse=True, scope="module")
def _keep_collections_short():
    """A full collection, as after each refusal, would otherwise walk over all that PyTorch has imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def _keep_fixtures_out_of_the_checkout(tmp_path_factory):
    """A fixture of a module or of the session runs before the next one, and a run makes `runs/` where it starts."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("working-folder"))
        yield


@pytest.fixture(autouse=True)
def _work_in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    log_to(None)  # a run that ended in an error is still open
    resuming.closed()
    end_progress()
    warnings_so_far(forget=True)


@pytest.fixture
def renders(monkeypatch):
    """For a test that looks at a plot, or at TensorBoard's graph."""
    monkeypatch.setenv("TEST_RENDERS", "1")
    shortcuts.drawn.clear()


@pytest.fixture
def real_data():
    """real_data("hymenoptera") is that path under $NETCARVE_DATA, or skips the test."""

    def find(name=""):
        root = os.environ.get("NETCARVE_DATA")
        if not root or not Path(root, name).exists():
            pytest.skip(f"needs $NETCARVE_DATA/{name}")
        return Path(root, name)

    return find


@pytest.fixture
def hub():
    """hub("timm/resnet18.a1_in1k") is that model's `hf:` name, or skips the test where the Hub cannot be reached."""

    def find(repository):
        try:
            hf_hub_download(repository, "config.json", etag_timeout=3)
        except Exception as error:
            pytest.skip(f"needs {repository} from the Hugging Face Hub ({type(error).__name__})")
        return f"hf:{repository}"

    return find


@pytest.fixture(scope="session")
def sample_model(tmp_path_factory):
    """The run folder of a LeNet-300-100 that knows the sample's classes well, at their own 28 pixels."""
    folder = tmp_path_factory.mktemp("sample-model")
    run_here("train_cifar.py", "--model", "lenet300", "--epochs", 3, "--lr", 0.05, "--out", "run", cwd=folder)
    return folder / "run"


@pytest.fixture(scope="session")
def supernet_run(tmp_path_factory):
    """The run folder of a briefly trained supernet."""
    folder = tmp_path_factory.mktemp("supernet")
    shortcuts.drawn.clear()
    run_here("train_supernet.py", *SMALL_SUPERNET, "--limit-train", 1536, "--epochs", 2, "--out", "run", cwd=folder)
    return folder / "run"


@pytest.fixture(scope="session")
def lenet_run(tmp_path_factory):
    """The run folder of a LeNet-5 with BatchNorm, trained on 16-pixel images."""
    folder = tmp_path_factory.mktemp("lenet")
    flags = ("--model", "lenet5", "--batchnorm", "--image-size", 16, "--shift", 0, "--epochs", 2, "--lr", 0.05)
    run_here("train_cifar.py", *flags, "--out", "run", cwd=folder)
    return folder / "run"


@pytest.fixture(scope="session")
def user(tmp_path_factory):
    """A user's own network, its weights and its pictures: see own_models.py."""
    return make_user(tmp_path_factory.mktemp("user"))


@pytest.fixture(scope="session")
def discs(tmp_path_factory):
    return make_discs(tmp_path_factory.mktemp("discs"))


@pytest.fixture(scope="session")
def other_discs(tmp_path_factory):
    return make_discs(tmp_path_factory.mktemp("other-discs"), seed=1)


@pytest.fixture(scope="session")
def stored(tmp_path_factory):
    """A folder of tiny runs, one of each kind, as format 1 wrote them. Copy a run before you change it."""
    folder = tmp_path_factory.mktemp("stored")
    zipfile.ZipFile(ROOT / "tests/stored/format-1.zip").extractall(folder)
    return folder
