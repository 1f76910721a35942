"""Other tools' checkpoints give their own network's answers, or a refusal that says how to get those."""

import argparse
import collections
import dataclasses
import enum
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from helpers import Trap, in_process, make_folder, predicted_alone, refused, result, run_script, table
from own_models import NAMES, TEST, TRAIN, VIEW, fitted, write_folder
from torch import nn

from lib.checkpoint import load_model
from lib.models import read_weights
from lib.utils import UserError

IN_PYTORCH = ("--latency-runtime", "pytorch")


def evaluated(weights, folder, *flags):
    return in_process("train_cifar.py", "--init", weights, "--evaluate", folder, *flags)["top1"]


def advised_flags(weights, folder, *flags):
    line = refused("train_cifar.py", "--init", weights, "--evaluate", folder, *flags)
    return shlex.split(re.search(r"`(.*?)`", line)[1])


def exported_answers(user, weights, *flags):
    """By the picture's number: the class and the probability that predict.py prints."""
    in_process("profile_model.py", weights, *flags, "--export", "onnx", "--seconds", 0.01, "--batches", 1)
    lines = predicted_alone("run", user.photos / "test")
    return {int(Path(path).stem): (name, float(probability)) for path, name, probability in lines}


ORDER = ["tote", "coat", "blouse"]


@pytest.mark.parametrize(
    "names",
    [
        {"class_to_idx": {name: row for row, name in sorted(enumerate(ORDER), key=lambda pair: pair[1])}},
        {"classes": ORDER},
        {"idx_to_class": dict(enumerate(ORDER))},
        {"hyper_parameters": {"class_names": list(np.array(ORDER))}},
        {"meta": {"dataset_meta": {"classes": tuple(ORDER)}}},
    ],
)
def test_a_checkpoints_own_order_of_classes_holds(names, user):
    torch.save({"model_state_dict": user.net.state_dict()} | names, "ordered.pth")
    folder = write_folder("ordered", ORDER, indices=TEST)
    assert evaluated("ordered.pth", folder / "test", *user.flags()) == pytest.approx(user.top1)


def test_a_wrong_order_is_refused_with_the_right_one_which_reaches_the_shipped_file(user):
    folder = write_folder("numbered", ["2", "9", "10"])
    assert advised_flags(user.bare, folder / "test", *user.flags()) == ["--classes", "2", "9", "10"]
    search = ("--init", user.bare, *user.flags(), "--dataset", folder, "--max-macs", "90%", "--evaluations", 2)
    assert "--classes 2 9 10" in refused("search_ga.py", *search)
    assert "--classes 2 9 10" in refused("profile_model.py", user.bare, *user.flags(), "--dataset", folder)
    assert not Path("runs").exists()
    assert evaluated(user.bare, folder / "test", *user.flags(), "--no-check-start") < 30

    Path("names.txt").write_bytes(b"\xef\xbb\xbf2\r\n9\r\n\r\n10\r\n")
    assert evaluated(user.bare, folder / "test", *user.flags(), "--classes", "names.txt") == pytest.approx(user.top1)
    found = in_process("search_ga.py", *search, "--classes", 2, 9, 10, "--latency-runtime", "onnx")
    assert found["start_top1"] == pytest.approx(user.top1)
    lines = predicted_alone("run", folder / "test")
    assert 100 * np.mean([Path(path).parent.name == name for path, name, _ in lines]) == pytest.approx(found["top1"])


def test_a_slip_in_the_names_is_no_new_task(user):
    given = ("--init", user.bare, *user.flags(), "--dataset", user.photos, "--classes")
    assert "where the data have shirt" in refused("train_cifar.py", *given, "bag", "coat", "shrit")
    assert "has 2 names" in refused("train_cifar.py", *given, "bag", "coat")
    assert "bag twice" in refused("train_cifar.py", *given, "bag", "bag", "coat")


def test_all_ranks_refuse_a_wrong_order(user):
    folder = write_folder("swapped", ["coat", "bag", "shirt"])
    flags = ("channels", "--init", user.bare, *user.flags(), "--dataset", folder.absolute())
    assert "--classes coat bag shirt" in run_script("prune.py", *flags, processes=2, status=1).stderr


def test_the_averaged_weights_are_used_in_the_view_of_the_settings(user):
    settings = argparse.Namespace(input_size=(3, 28, 28), mean=(0.5,) * 3, std=(0.5,) * 3, crop_pct=1.0, model_ema=True)
    early = user.nets["build"]().state_dict()
    torch.save({"state_dict": early, "state_dict_ema": user.net.state_dict(), "args": settings}, "timm.pth.tar")
    assert evaluated("timm.pth.tar", user.photos / "test", *user.flags()[:2]) == pytest.approx(user.top1)


def test_timms_saver_names_the_network_and_leaves_its_view_to_timm():
    net = timm.create_model("test_resnet", num_classes=3)
    arguments = argparse.Namespace(model="test_resnet", img_size=None, input_size=None, mean=None, crop_pct=0.5)
    timm.utils.CheckpointSaver(net, torch.optim.SGD(net.parameters()), arguments).save_checkpoint(0)
    facts, wanted = read_weights("last.pth.tar").facts, timm.data.resolve_data_config({"crop_pct": 0.5}, model=net)
    assert (facts["name"], facts["mean"], facts["crop_fraction"]) == ("timm:test_resnet", list(wanted["mean"]), 0.5)
    assert (facts["image_size"], facts["interpolation"]) == (wanted["input_size"][1], wanted["interpolation"])


class Size(enum.Enum):
    SMALL = 1


class Settings(dict):
    pass


class Groups(list):
    pass


@dataclasses.dataclass
class Config:
    mean: float
    std: float
    img_size: int
    crop_pct: float


@pytest.mark.parametrize("prefix", ["model.", "net.backbone.", "module.model._orig_mod."])
def test_weights_load_under_any_prefix_and_beside_any_settings_of_which_none_is_run(prefix, user):
    tensors = {prefix + key: tensor for key, tensor in user.net.state_dict().items()}
    tensors |= {"loss.weight": torch.ones(3)} if prefix == "model." else {}
    beside = Settings(data=Path("photos"), size=Size.SMALL, trap=Trap(), groups=Groups([1]), loss=nn.MSELoss())
    beside |= {"counts": collections.defaultdict(int, a=1), "history": np.ones(3), "best": np.float32(1)}
    torch.save({"state_dict": tensors, "hyper_parameters": beside, "config": Config(0.5, 0.5, 28, 1.0)}, "a.ckpt")
    assert evaluated("a.ckpt", user.photos / "test", *user.flags()[:2]) == pytest.approx(user.top1)
    assert not Path("sprung").exists()


def test_of_two_networks_in_a_file_the_averaged_one_is_used_and_a_further_layer_is_refused(user):
    def saved(**networks):
        tensors = {f"{name}.{key}": x for name, net in networks.items() for key, x in net.state_dict().items()}
        torch.save({"state_dict": tensors}, "a.ckpt")
        return "a.ckpt", user.photos / "test", *user.flags()

    fresh = user.nets["build"]()
    assert evaluated(*saved(model=fresh, model_ema=user.net)) == pytest.approx(user.top1)
    with pytest.raises(UserError, match=r"several such networks, under student\., teacher\."):
        evaluated(*saved(student=fresh, teacher=user.net))
    with pytest.raises(UserError, match="does not fit"):
        evaluated(*saved(backbone=user.net, head=nn.Linear(3, 3)))


def test_a_squashed_view_is_advised_and_reaches_predict_py(user):
    wide = write_folder("wide", size=(84, 28), indices=TEST) / "test"
    assert advised_flags(user.bare, wide, *user.flags()) == ["--squash"]
    squashed = ("--model", user.flags()[1], *VIEW[:6], "--squash")
    top1 = evaluated(user.bare, wide, *squashed)
    assert top1 == pytest.approx(user.top1, abs=2)
    exported_answers(user, user.bare, *squashed, "--classes", *NAMES)
    lines = predicted_alone("run", wide)
    assert 100 * np.mean([Path(path).parent.name == name for path, name, _ in lines]) == pytest.approx(top1)


def test_a_wrong_normalisation_and_a_wrong_order_are_mended_by_one_refusal(user):
    folder, wrong = write_folder("ordered", ORDER, indices=TEST) / "test", (*user.flags(), "--mean", 0, "--std", 1)
    assert advised_flags(user.bare, user.photos / "test", *wrong) == ["--mean", "0.5", "--std", "0.5"]
    assert evaluated(user.bare, folder, *wrong, *advised_flags(user.bare, folder, *wrong)) == pytest.approx(user.top1)


def test_a_network_that_takes_blue_first_is_found_out():
    make_folder("colours", {"red": 30, "blue": 30, "green": 30})
    Path("net.py").write_text("from torch import nn\nnet = lambda: nn.Sequential(nn.Flatten(), nn.Linear(3, 3))")
    torch.save({"1.weight": torch.eye(3), "1.bias": torch.zeros(3)}, "bgr.pth")
    flags = ("--model", "net.py:net", "--mean", 0, "--std", 1, "--image-size", 1, "--classes", "blue", "green", "red")
    with pytest.raises(UserError, match="--classes red green blue"):  # with these pictures, the two look the same
        evaluated("bgr.pth", "colours", *flags)
    assert evaluated("bgr.pth", "colours", *flags, "--bgr") == 100


def test_a_start_near_chance_is_scored_and_trained_but_neither_searched_nor_pruned(user):
    torch.save(user.nets["build"]().state_dict(), "random.pth")
    start = ("--init", "random.pth", *user.flags(), "--dataset", user.photos)
    assert "near chance" in refused("search_ga.py", *start)
    assert "near chance" in refused("prune.py", "channels", *start)
    assert evaluated("random.pth", user.photos / "test", *user.flags()) < 45
    assert in_process("train_cifar.py", *start, "--epochs", 1, "--max-steps", 1)["start_top1"] < 45


def test_a_softmax_inside_the_network_is_not_applied_twice(user):
    wanted = user.net(user.images).softmax(1)
    found = in_process("train_cifar.py", "--init", user.bare, *user.flags("with_softmax"), "--predict", user.photos)
    for row in found["predictions"]:
        assert row["probability"] == pytest.approx(float(wanted[int(Path(row["path"]).stem)].max()), abs=1e-5)
    for index, (_, probability) in exported_answers(user, user.bare, *user.flags("with_softmax")).items():
        assert probability == pytest.approx(float(wanted[index].max()), abs=1e-4)

    pruning = ("--init", user.bare, "--dataset", user.photos, "--epochs", 1, "--max-steps", 2, *IN_PYTORCH)
    in_process("prune.py", "channels", *pruning, *user.flags(), "--out", "logits")
    in_process("prune.py", "channels", *pruning, *user.flags("with_softmax"), "--out", "softmax")
    losses = [float(table(f"{run}/metrics.csv")[-1]["train_teacher_loss"]) for run in ("logits", "softmax")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


@pytest.mark.parametrize("function", ["one_logit", "one_probability"])
def test_one_output_tells_two_classes_apart(function, user):
    is_shirt = user.labels == 2
    net = fitted(user.nets["one_logit"](), user.images, is_shirt.float()[:, None], nn.BCEWithLogitsLoss())
    net[-2].weight *= 8  # so that some probabilities round to 1
    torch.save(net.state_dict(), "binary.pth")
    folder, shares = write_folder("two", ["other", "other", "shirt"]), net(user.images)[:, 0].sigmoid()
    top1 = 100 * float(((shares > 0.5) == is_shirt)[TEST].double().mean())
    assert evaluated("binary.pth", folder / "test", *user.flags(function)) == pytest.approx(top1)
    answers = exported_answers(user, "binary.pth", *user.flags(function), "--classes", "other", "shirt")
    for index, (name, probability) in answers.items():
        assert (probability if name == "shirt" else 1 - probability) == pytest.approx(float(shares[index]), abs=1e-4)
    search = ("--dataset", folder, "--max-macs", "80%", "--evaluations", 2, "--latency-runtime", "onnx")
    found = in_process("search_ga.py", "--init", "binary.pth", *user.flags(function), *search)
    assert found["top1"] > top1 - 10
    assert load_model("run", user.nets[function]())(user.images[:5]).shape == (5, 2)


def test_a_named_network_keeps_its_one_output():
    net = torchvision.models.resnet18(num_classes=1).eval()
    torch.save({"model": net.state_dict(), "classes": ["other", "shirt"]}, "binary.pth")
    folder = write_folder("two", ["other", "other", "shirt"], indices=[*TRAIN[:20], *TEST[:10]])
    flags = ("--model", "resnet18", "--mean", 0, "--std", 1, "--image-size", 32, "--dataset", folder, "--epochs", 0)
    in_process("train_cifar.py", "--init", "binary.pth", *flags)
    images = torch.rand(2, 3, 32, 32)
    torch.testing.assert_close(load_model("run")(images).softmax(1)[:, 1:], net(images).sigmoid())


@pytest.mark.parametrize("change", ["head", "stem"])
def test_a_changed_torchvision_network_gets_the_function_that_builds_it(change, user):
    net = torchvision.models.resnet18(num_classes=3)
    if change == "head":
        net.fc = nn.Sequential(nn.Linear(512, 64), nn.ReLU(), nn.Dropout(), nn.Linear(64, 3))
    else:
        net.conv1 = nn.Conv2d(1, 64, 7, 2, 3, bias=False)
    torch.save(net.state_dict(), "changed.pth")
    line = refused(
        "train_cifar.py", "--init", "changed.pth", "--model", "resnet18", *VIEW, "--evaluate", user.photos / "test"
    )
    assert "--model net.py:build" in line
    exec("\n".join(re.findall(r"`(.*?)`", line)), written := {})
    (rebuilt := written["build"]()).load_state_dict(net.state_dict())
    images = torch.rand(2, net.conv1.in_channels, 32, 32)
    torch.testing.assert_close(rebuilt.eval()(images), net.eval()(images))


def test_an_oblong_input_reaches_the_model_file_and_predict_py(user):
    images = nn.functional.interpolate(user.images, (14, 28), mode="bilinear", antialias=True)
    net = fitted(user.nets["oblong"](), images, user.labels, nn.CrossEntropyLoss())
    torch.save(net.state_dict(), "oblong.pth")
    assert "HEIGHTxWIDTH" in refused(
        "train_cifar.py", "--init", "oblong.pth", *user.flags("oblong"), "--predict", user.photos
    )
    flags = (*user.flags("oblong"), "--image-size", "14x28", "--squash", "--classes", *NAMES)
    answers = exported_answers(user, "oblong.pth", *flags)
    assert np.mean([name == NAMES[net(images[index][None]).argmax()] for index, (name, _) in answers.items()]) > 0.98
    in_process("train_cifar.py", "--init", "oblong.pth", *flags, "--dataset", user.photos, "--epochs", 1)
    assert load_model("run", user.nets["oblong"]()).card.view.shape == (14, 28)
    assert in_process("train_cifar.py", "--resume", "--out", "run", "--epochs", 2)["top1"] > 60


def test_what_cannot_be_read_says_the_true_reason_and_what_to_do(user):
    def reason(weights):
        return refused("search_ga.py", "--init", weights, *user.flags(), "--dataset", user.photos)

    for step in (500, 1000):
        Path(f"trainer/checkpoint-{step}").mkdir(parents=True)
        Path(f"trainer/checkpoint-{step}/config.json").write_text("{}")
    assert "give the path of one of them: checkpoint-1000, checkpoint-500" in reason("trainer")
    torch.jit.trace(user.net, user.images[:2]).save("script.pt")
    torch.save({"net": user.net}, "pickled.pt")
    for file, words in (("script.pt", "TorchScript"), ("pickled.pt", "pickled code")):
        line = reason(file)
        assert words in line
        exec(line[line.index("torch.save") :])
        assert evaluated("weights.pt", user.photos / "test", *user.flags()) == pytest.approx(user.top1)
    Path("theirs.onnx").touch()
    assert "the checkpoint that it was exported from" in reason("theirs.onnx")

    shutil.copytree(user.photos / "test", "two", ignore=shutil.ignore_patterns("coat"))
    assert "give all of them as --classes" in refused(
        "train_cifar.py", "--init", user.bare, *user.flags(), "--evaluate", "two"
    )
    is_kept = user.labels[TEST] != 1
    wanted = 100 * float((user.net(user.images[TEST]).argmax(1) == user.labels[TEST])[is_kept].double().mean())
    assert evaluated(user.bare, "two", *user.flags(), "--classes", *NAMES) == pytest.approx(wanted)


def test_a_new_class_gets_a_fitted_row_even_with_no_epochs(user):
    torch.save({"model": user.net.state_dict(), "classes": NAMES}, "named.pth")
    folder = write_folder("renamed", ["bag", "coat", "blouse"])
    in_process("train_cifar.py", "--init", "named.pth", *user.flags(), "--dataset", folder, "--epochs", 0)
    assert result("run")["top1"] > user.top1 - 10
    assert not load_model("run", user.nets["build"]()).card.untrained_head
