"""No file is lost, and no flag, label or metric is dropped, without a word."""

import io
import json
import shutil
import tarfile
from functools import partial
from pathlib import Path

import pytest
import torch
from helpers import (
    ROOT,
    SMALL_CLASSIFIER,
    evolved,
    in_process,
    picture,
    prune,
    refused,
    result,
    run_here,
    run_script,
    sample_data,
    table,
)
from PIL import Image

from lib.checkpoint import load_model
from lib.detection import detect, inference
from lib.detection.labels.reading import read_labels
from lib.models import read_weights
from lib.nas import GeneticSpec, breeding, load_table
from lib.profiling import Budget
from lib.utils import UserError, load_function

train = partial(in_process, "train_cifar.py")


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("[!.]*") if path.is_file()}


def test_overwrite_keeps_all_that_the_script_did_not_write():
    Path("run/tb").mkdir(parents=True)
    Path("run/log.txt").write_text("my notes\n")
    train(*SMALL_CLASSIFIER, "--out", "run")
    for name in ("tb/notes.txt", "model.onnx", "arch.json", "predictions/mine.txt", "seed-1/model.pt"):
        Path("run", name).parent.mkdir(exist_ok=True)
        Path("run", name).write_text("mine")
    mine = {path for path, content in files("run").items() if content == b"mine"}
    train(*SMALL_CLASSIFIER, "--out", "run", "--overwrite")
    assert {path for path, content in files("run").items() if content == b"mine"} == mine
    log = Path("run/log.txt").read_text()
    assert (log.startswith("my notes\n"), log.count("run folder:"), len([*Path("run/tb").glob("events*")])) == (
        True,
        1,
        1,
    )


def test_overwrite_refuses_another_scripts_run_a_trained_model_and_any_input(stored, discs):
    shutil.copytree(stored / "classifier", "a")
    before = files("a")
    over = ("--out", "a", "--overwrite")
    assert "holds a run of train_cifar.py" in refused("profile_model.py", "lenet5", *over)
    assert "holds a run of train_cifar.py" in refused("prune.py", "gradual", *over)
    assert "holds a trained model" in refused("train_cifar.py", "--init", stored / "cosine", "--predict", discs, *over)
    assert files("a") == before

    in_process(
        "train_retinaface.py", "--init", stored / "detector", "--detect", next(discs.rglob("*.PNG")), "--out", "b"
    )
    again = ("--init", stored / "detector", "--detect", "b/drawn", "--out", "b", "--overwrite")
    assert "own --detect, which would be lost" in refused("train_retinaface.py", *again)

    Path("c/predictions").mkdir(parents=True)
    picture((0, 0, 0)).save("c/predictions/mine.png")
    for _ in range(2):
        found = train("--init", "a", "--predict", "c/predictions", "--out", "c", "--overwrite")
    assert [Path(row["path"]).is_file() for row in found["predictions"]] == [True]


@pytest.mark.parametrize(
    "flags",
    [("--gamma", 0.5), ("--test-fraction", 0.3), ("--temperature", 2), ("--muon-momentum", 0.1), ("--bench-steps", 2)],
)
def test_a_flag_that_does_nothing_is_named(flags):
    (warning,) = train(*SMALL_CLASSIFIER, "--epochs", 0, *flags)["warnings"]
    assert warning.startswith(f"{flags[0]} is not used")


def test_predict_names_the_training_flags_that_it_does_not_use(stored):
    picture((0, 0, 0)).save("a.png")
    found = train("--init", stored / "classifier", "--predict", "a.png", "--lr", 0.3, "--mixup", 1)
    assert found["warnings"] == ["--lr, --mixup are not used: they are for runs with no --predict and no --evaluate"]


def test_a_function_that_loads_its_own_weights_can_be_frozen(sample_model):
    code = f"from lib.checkpoint import load_model\nnet = lambda: load_model({str(sample_model)!r}).net"
    Path("loaded.py").write_text(code)
    found = train("--model", "loaded.py:net", "--freeze-backbone", "--epochs", 1, "--lr", 0.01, "--shift", 0)
    assert (found["trainable_params"], found["top1"] > 75) == (1010, True)


def test_batchnorm_of_low_momentum_gets_statistics_that_fit_its_weights():
    layers = "nn.Flatten(), nn.Linear(784, 64), nn.BatchNorm1d(64, momentum=0.001), nn.ReLU(), nn.Linear(64, 10)"
    Path("slow.py").write_text(f"from torch import nn\nnet = lambda: nn.Sequential({layers})")
    train("--model", "slow.py:net", "--epochs", 1, "--augment", "none")
    model = load_model("run", load_function("slow.py:net")())
    images = torch.cat(sample_data().calibration(2048))
    seen = model.net[:2](model.normalise(images))
    assert (model.net[2].running_var / seen.var(0)).log().abs().max() < 0.2


def test_labels_in_shares_of_the_picture_are_refused():
    Path("label.txt").write_text("# a.jpg\n0 0.5 0.5 0.1 0.1\n# b.jpg\n0 0.3 0.6 0.2 0.2\n")
    with pytest.raises(UserError, match="like YOLO's"):
        read_labels("label.txt", need_pictures=False)


def test_deepspeeds_own_spellings_are_accepted():
    bits = {"start_bits": 12, "target_bits": 4, "quantization_period": 0}
    channels = {"params": {"dense_ratio": 0.5}, "modules": ["layer1.0.conv1"]}
    channels["related_modules"] = [["layer1.0.conv2", "layer1.0.bn1"]]
    groups = {"weight_quantization": {"params": bits, "modules": ["layer3"]}, "channel_pruning": channels}
    shared = {"enabled": True, "schedule_offset": 0}
    techniques = {name: {"shared_parameters": shared, "different_groups": {"a": one}} for name, one in groups.items()}
    Path("ds.json").write_text(json.dumps({"compression_training": techniques}))
    small = ("--limit-train", 32, "--limit-eval", 32, "--image-size", 8, "--pretrain-epochs", 0, "--epochs", 1)
    found = prune("compress", "--deepspeed-config", "ds.json", "--model", "resnet20", "--no-batchnorm", *small)
    net = load_model("run").net
    assert (len(net.layer1[0].conv1.weight), len(net.layer3[1].conv1.weight.unique()) <= 16) == (8, True)
    assert "matches no layer" in found["warnings"][0]


def test_a_legacy_tar_checkpoint_is_named_with_its_mend():
    with tarfile.open("old.pth", "w") as archive:
        for name in ("sys_info", "pickle", "tensors", "storages"):
            archive.addfile(tarfile.TarInfo(name), io.BytesIO())
    with pytest.raises(UserError, match=r"legacy tar format.*torch\.save\(torch\.load\('old\.pth'"):
        read_weights("old.pth")


@pytest.mark.parametrize(
    ("blocks", "words"), [(8, ("profile_model.py", "m")), (3, ("train_cifar.py", *SMALL_CLASSIFIER))]
)
def test_a_limit_on_file_size_ends_in_one_line(blocks, words, sample_model):
    Path("m").symlink_to(sample_model)
    done = run_script("tests/with_file_limit.py", 1024 * blocks, ROOT / words[0], *words[1:], status=2)
    assert (len(done.stderr.splitlines()), "ulimit" in done.stderr) == (1, True), done.stderr


def test_a_huge_picture_is_searched_at_a_bounded_size_and_its_faces_keep_their_place(stored, discs, monkeypatch):
    model, small = load_model(stored / "detector"), Image.open(discs / "images/an event/0.PNG")
    wanted, sizes = detect(model, small)[0, :4], []
    monkeypatch.setattr(inference, "MAX_PIXELS", small.width * small.height)
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].shape[2:]))
    found = detect(model, small.resize((5 * small.width, 5 * small.height)))[0, :4]
    assert sizes == [(small.height, small.width)]
    assert found / 5 == pytest.approx(wanted, abs=2)


def test_the_surrogates_fits_grow_slower_than_the_evaluations(monkeypatch):
    entries = {f"{n:011b}": {"flops": 1 + n, "params": 1, "mean_acc": n * 37 % 100} for n in range(2048)}
    Path("table.json").write_text(json.dumps(entries))
    space, fits = load_table("table.json"), []
    monkeypatch.setattr(
        breeding, "upper_confidence_bounds", lambda genes, _, known: fits.append(1) or [0] * (len(genes) - len(known))
    )
    spec = GeneticSpec(population=10, children=1, evaluations=1000)
    found = evolved(space, space.scores, Budget(), spec)
    assert len({candidate.genes for candidate in found}) == 1000
    assert len(fits) < 230  # 90 + 50 * (1/2 + 1/3 + ... + 1/19)


@pytest.mark.parametrize(("name", "best"), [("val_f1", 2), ("val_error", 3)])
def test_a_copys_own_metric_chooses_the_epoch_and_is_reported(name, best):
    own = f"return {{{name!r}: [5.0, 9.0, 1.0, 3.0][int(next(EPOCHS)) % 4]}}"
    text = (ROOT / "train_cifar.py").read_text().replace("return task.validate(model) | clean", own)
    text = text.replace("DEFAULT_MODEL =", "EPOCHS = iter(range(8))\nDEFAULT_MODEL =")
    Path("mine.py").write_text(
        text.replace("    cli.add_run_flags", '    add("--eps", float, 1.0, "mine")\n    cli.add_run_flags')
    )
    flags = (*SMALL_CLASSIFIER, "--epochs", 4, "--optimizer", "adam", "--lr", 1e-3, "--out")
    run_here(Path("mine.py").resolve(), *flags, "run", "--repeats", 2, "--eps", 100)
    assert (result("run")["epoch"], result("run")[name]) == (best, [5.0, 9.0, 1.0][best - 1])
    train(*flags, "plain")
    assert [row["train_loss"] for row in table("run/seed-0/metrics.csv")] == [
        r["train_loss"] for r in table("plain/metrics.csv")
    ]


def test_a_lenet_does_well_with_the_defaults():
    assert prune("oneshot", "--model", "lenet300", "--sparsity", 0.5)["start_top1"] > 83
