"""Classes are matched by name, and a head that is random is never scored."""

import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from helpers import CPU, assert_identical, in_process, prune, refused, result, run_script, sample_data, sample_folder
from torchvision import datasets, transforms

from lib.checkpoint import load_model, save_model
from lib.data import DataSpec, load_data
from lib.data.classes import imagenet_classes, match_classes
from lib.tasks import ClassifierTask, PictureSpec, StartSpec, read_start
from lib.utils import UserError

train = partial(in_process, "train_cifar.py")
QUICK = ("--workers", 0, "--batch-size", 16)


@torch.no_grad()
def right_answers(run, folder):
    """By torchvision's ImageFolder and the classes' names: the share in percent, and the count."""
    model = load_model(run)
    pictures = datasets.ImageFolder(folder, transforms.Compose([transforms.Grayscale(), transforms.ToTensor()]))
    said = [model.card.classes[model(image[None]).argmax()].replace("/", "_") for image, _ in pictures]
    right = sum(name == pictures.classes[label] for name, label in zip(said, pictures.targets, strict=True))
    return pytest.approx(100 * right / len(said)), len(said)


def with_splits(root, **options):
    sample_folder(f"{root}/train", first=12, **options)
    return sample_folder(f"{root}/test", **options)


@pytest.mark.parametrize("classes", [range(10), (1, 5, 9), (7,)])
def test_evaluate_scores_every_picture_with_the_models_own_head(classes, sample_model):
    folder = sample_folder("photos", classes=classes)
    found = train("--init", sample_model, "--evaluate", folder, "--workers", 0)
    assert (found["top1"], found["test_images"]) == right_answers(sample_model, folder)
    assert found["top1"] > 65
    assert "warnings" not in found


def test_evaluate_counts_each_picture_once_on_two_processes(sample_model):
    flags = ("--init", sample_model, "--evaluate", sample_folder("photos", 3), "--eval-batch-size", 4, "--out", "run")
    run_script("train_cifar.py", *flags, processes=2)
    assert (result("run")["top1"], result("run")["test_images"]) == right_answers(sample_model, "photos")


@pytest.mark.parametrize("classes", [range(10), (1, 5, 9)])
@pytest.mark.parametrize("script", ["train_cifar.py", "prune.py oneshot", "profile_model.py"])
def test_every_script_scores_classes_in_another_order_or_some_of_them_by_name(script, classes, sample_model):
    wanted, _ = right_answers(sample_model, with_splits("photos", classes=classes))
    own = ("--seconds", 0.01, "--batches", 1) if script == "profile_model.py" else ("--epochs", 0)
    found = in_process(*script.split(), "--init", sample_model, "--dataset", "photos", "--workers", 0, *own)
    assert found.get("start_top1", found["top1"]) == wanted


def test_a_teacher_teaches_by_name(sample_model):
    with_splits("photos", per_class=30, classes=(1, 5, 8, 9))
    flags = ("--model", "lenet300", "--image-size", 28, "--augment", "none", "--epochs", 4, "--lr", 0.01, *QUICK)
    assert train("--dataset", "photos", *flags, "--teacher", sample_model, "--label-weight", 0)["top1"] > 80
    Path("photos/train/Bag").rename("photos/train/Purse")
    Path("photos/test/Bag").rename("photos/test/Purse")
    assert "does not know the classes Purse" in refused(
        "train_cifar.py", "--dataset", "photos", "--teacher", sample_model
    )


def test_old_names_keep_their_rows_and_new_rows_are_not_scored_until_they_are_fitted(sample_model):
    with_splits("photos", classes=(1, 5, 9))
    for split in ("train", "test"):
        Path("photos", split, "Sandal").rename(f"photos/{split}/Flip-flop")
    start = read_start(StartSpec(init=str(sample_model), dataset="photos"))
    new = ClassifierTask(PictureSpec(DataSpec("photos", workers=0)), start, CPU).new_model()
    assert (new.card.classes, new.card.untrained_head) == (["Ankle boot", "Flip-flop", "Trouser"], True)
    assert_identical([*new.net.parameters()][-2][[0, 2]], [*load_model(sample_model).net.parameters()][-2][[9, 1]])
    save_model(new, "new.pt")  # as `--epochs 0` wrote it up to release 0.3

    assert "no trained head" in refused("train_cifar.py", "--init", "new.pt", "--evaluate", "photos/test")
    assert "never trained" in refused("train_cifar.py", "--dataset", "photos", "--teacher", "new.pt")
    profiled = in_process("profile_model.py", "new.pt", "--dataset", "photos", "--seconds", 0.01, "--out", "a")
    assert profiled["top1"] is None
    assert prune("oneshot", "--init", "new.pt", "--dataset", "photos", *QUICK, "--out", "b")["start_top1"] > 70
    assert train("--init", sample_model, "--dataset", "photos", "--epochs", 0, *QUICK, "--out", "c")["top1"] > 70
    assert "new rows for Flip-flop" in Path("c/log.txt").read_text()


def test_training_on_some_classes_keeps_only_their_rows(sample_model):
    with_splits("photos", classes=(9, 1, 5))
    train("--init", sample_model, "--dataset", "photos", "--epochs", 1, "--lr", 1e-12, *QUICK)
    assert load_model("run").card.classes == ["Trouser", "Sandal", "Ankle boot"]
    old, new = ([*load_model(run).net.parameters()][-2] for run in (sample_model, "run"))
    torch.testing.assert_close(new, old[[1, 5, 9]])


def test_evaluate_refuses_what_it_cannot_score(sample_model):
    with_splits("photos", per_class=2, classes=(1, 5))
    evaluate = partial(refused, "train_cifar.py", "--init", sample_model, "--evaluate")
    assert "has splits" in evaluate("photos")
    assert "needs a folder of pictures for each class" in evaluate("photos/test/Sandal")
    shutil.move("photos/test/Sandal", "photos/test/Sandals")
    assert "does not know the classes Sandals; did you mean Sandal?" in evaluate("photos/test")


def test_spellings_match_but_two_names_never_become_one_class():
    assert match_classes(["ankle_boot", "T-shirt_top", "hat"], sample_data().classes) == [9, 0, None]
    assert match_classes(["C", "C++", "c#"], ["C", "Go"]) == [0, None, None]
    assert match_classes(["1.5", "15"], ["15", "1.5"]) == [1, 0]


def test_imagenets_classes_answer_to_wordnet_ids_english_names_and_numbers():
    known = list(imagenet_classes())
    assert (
        match_classes(["n01443537", "n15075141"], known)
        == match_classes(["Goldfish", "toilet_tissue"], known)
        == [1, 999]
    )
    assert match_classes(["goldfish", "my cat"], known) == [None, None]
    assert match_classes(["crane"], known) == [None]  # the bird, or the machine
    numbers = sorted(map(str, range(1000)))
    assert match_classes(numbers, known) == [*map(int, numbers)]
    assert match_classes(["0", "1"], known) == [None, None]


OWN = """
import torch
from torch.utils.data import TensorDataset
from torchvision import datasets, transforms

def of(labels):
    return [TensorDataset(torch.rand(8, 1, 8, 8), labels)] * 2

floats = lambda: of(torch.linspace(0, 2, 8))
vectors = lambda: of(torch.eye(8))
maps = lambda: of(torch.zeros(8, 8, 8).long())
negative = lambda: of(torch.arange(8) - 1)
dicts = lambda: [[(torch.rand(1, 8, 8), {"boxes": 1})]] * 2
folders = lambda: [datasets.ImageFolder(name, transforms.ToTensor()) for name in ("train", "test")]
"""


@pytest.mark.parametrize("kind", ["floats", "vectors", "maps", "negative", "dicts"])
def test_labels_of_another_task_are_refused(kind):
    Path("other_tasks.py").write_text(OWN)
    with pytest.raises(UserError, match=r"not a class number.*lib\.api"):
        load_data(DataSpec(f"other_tasks.py:{kind}"), CPU)


def test_a_users_test_set_that_lacks_a_class_keeps_its_names():
    Path("lacking.py").write_text(OWN)
    sample_folder("train", 2, (1, 5, 8))
    sample_folder("test", 1, (1, 5), first=2)
    data = load_data(DataSpec("lacking.py:folders", workers=0), CPU)
    assert [data.classes[data.test.label(index)] for index in range(2)] == ["Sandal", "Trouser"]
