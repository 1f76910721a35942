"""Several labels a picture: the score against scikit-learn's, and the task through every script."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from helpers import in_process, predicted_alone, refused, result, run_script, table
from hypothesis import given
from hypothesis import strategies as st
from own_models import TEST, TRAIN, fitted, write_picture
from PIL import Image
from sklearn.metrics import average_precision_score
from torch import nn

from lib.checkpoint import load_model
from lib.tasks import expected_map_drop
from lib.tasks.subsets import _sample
from lib.utils import mean_average_precision, weighted_mean_average_precision

LABELS = ["bag", "garment", "bright"]
IN_PYTORCH = ("--latency-runtime", "pytorch")


@pytest.fixture(scope="module")
def tags(user, tmp_path_factory):
    """A folder in Roboflow's layout, and its labels."""
    folder = tmp_path_factory.mktemp("tags")
    labels = torch.stack([user.labels == 0, user.labels > 0, user.pixels.float().mean((1, 2)) > 90], 1).int()
    for split, indices in (("train", TRAIN), ("test", TEST)):
        for index in indices:
            write_picture(folder / split / f"{index}.png", user.pixels[index])
        rows = [", ".join([f"{index}.png", *map(str, labels[index].tolist())]) for index in indices]
        (folder / split / "_classes.csv").write_text("\n".join([", ".join(["filename", *LABELS]), *rows]))
    return folder, labels.float()


@given(st.integers(0, 1000))
def test_the_map_is_scikit_learns_also_with_ties_and_weights(seed):
    rng = np.random.default_rng(seed)
    scores, labels, weights = rng.integers(5, size=(30, 4)), rng.random((30, 4)) < 0.3, rng.random((1, 30))
    labels[0] = True
    assert mean_average_precision(scores, labels) == pytest.approx(100 * average_precision_score(labels, scores))
    wanted = 100 * average_precision_score(labels, scores, sample_weight=weights[0])
    assert weighted_mean_average_precision(scores, labels, weights)[0] == pytest.approx(wanted)


def test_a_table_of_several_labels_trains_prunes_searches_exports_and_predicts(tags, user):
    folder, labels = tags
    training = ("--model", "lenet5", "--image-size", 28, "--crop-fraction", 1, "--augment", "none", "--epochs", 4)
    data = ("--dataset", folder, "--val-fraction", 0.2)
    run_script(
        "train_cifar.py", *data, *training, "--optimizer", "adam", "--batch-size", 32, "--out", "model", processes=2
    )
    logits = load_model("model")(user.images[TEST] / 2 + 0.5).detach()
    trained = result("model")
    assert trained["map"] == pytest.approx(100 * average_precision_score(labels[TEST], logits), abs=0.01)
    assert 90 < trained["map_low"] < trained["map"] < trained["map_high"]
    assert in_process("train_cifar.py", "--init", "model", "--evaluate", folder / "test")["map"] == pytest.approx(
        trained["map"], abs=0.01
    )
    assert {row["true labels"] for row in table("run/predictions.csv")} >= {"bag", "garment|bright"}

    pruned = in_process("prune.py", "channels", "--init", "model", *data, "--epochs", 1, *IN_PYTORCH, "--out", "pruned")
    assert pruned["macs"] <= trained["macs"] / 2
    assert pruned["map"] > trained["map"] - 3
    search = ("--max-drop", 3, "--evaluations", 2, *IN_PYTORCH)
    found = in_process("search_ga.py", "--init", "model", *data, *search, "--out", "fast")
    assert found["file_map"] == pytest.approx(found["start_map"] - found["drop"])
    assert "mAP" in Path("fast/report.html").read_text()

    in_process("profile_model.py", "model", *data, "--export", "int8", "--seconds", 0.01, "--out", "files")
    ours = in_process("train_cifar.py", "--init", "model", "--predict", folder / "test")["predictions"]
    alone = predicted_alone("files", folder / "test", "--file", "files/model.onnx")
    for row, (path, named, *each) in zip(ours, alone, strict=True):
        wanted = logits[int(Path(path).stem) - TEST[0]].sigmoid()
        assert (
            row["labels"] == named == "|".join(name for name, share in zip(LABELS, wanted, strict=True) if share > 0.5)
        )
        assert [float(cell.split()[1]) for cell in each] == pytest.approx(wanted.tolist(), abs=1e-4)
    assert "is for the task multilabel" in refused("prune.py", "admm", "--dataset", folder)


def test_foreign_sigmoids_are_checked_against_the_labels_and_searched(tags, user):
    folder, labels = tags
    net = fitted(user.nets["build"](), user.images, labels[:, [2, 0, 1]], nn.BCEWithLogitsLoss())
    torch.save(net.state_dict(), "tags.pth")
    start = ("--init", "tags.pth", *user.flags("with_sigmoids"), "--dataset", folder, "--max-macs", "80%", *IN_PYTORCH)
    assert "--classes bright bag garment" in refused("search_ga.py", *start)
    found = in_process("search_ga.py", *start, "--classes", "bright", "bag", "garment", "--evaluations", 2)
    wanted = average_precision_score(labels[TEST][:, [2, 0, 1]], net(user.images[TEST]))
    assert found["start_map"] == pytest.approx(100 * wanted, abs=0.01)
    assert found["val_map"] is None
    assert found["val_agreement"] > 90


def test_a_new_head_is_fitted_to_several_labels(tags, user):
    torch.save({"model": user.net.state_dict(), "classes": ["a", "b", "c"]}, "other.pth")
    flags = ("--init", "other.pth", *user.flags(), "--dataset", tags[0], "--epochs", 0)
    assert in_process("train_cifar.py", *flags)["map"] > 90


def test_a_transformers_config_implies_the_task(tags):
    small = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 32,
        "initializer_range": 0.5,
    }
    config = transformers.ViTConfig(
        id2label=dict(enumerate(LABELS)), problem_type="multi_label_classification", **small
    )
    net, processor = transformers.ViTForImageClassification(config).eval(), transformers.ViTImageProcessor(size=32)
    for part in (net, processor):
        part.save_pretrained("vit")
    path = tags[0] / "test" / f"{TEST[0]}.png"
    (row,) = in_process("train_cifar.py", "--init", "vit", "--predict", path)["predictions"]
    wanted = net(**processor(Image.open(path).convert("RGB"), return_tensors="pt")).logits[0].sigmoid().tolist()
    assert [row[f"probability of {name}"] for name in LABELS] == pytest.approx(wanted, abs=0.02)


def test_a_sample_that_teaches_a_head_keeps_the_pictures_of_a_rare_label():
    class Split(list):
        label = list.__getitem__

        def subset(self, places):
            return [self[place] for place in places]

    split = Split([1.0, float(place % 1000 == 7)] for place in range(5000))
    data = SimpleNamespace(channels=3, view=SimpleNamespace(shape=(8, 8)), classes=["common", "rare"])
    kept = _sample(split, data, keeps_rare_classes=True, most=100)
    assert (len(kept), sum(rare for _, rare in kept)) == (100, 5)


def test_the_expected_drop_on_memorised_pictures_does_not_hide_what_new_pictures_lose():
    torch.manual_seed(0)
    features, truth = torch.randn(5300, 100), torch.randn(100, 5)
    labels = (features @ truth > 5).float()
    seen, new, net = features[:300], features[300:], nn.Linear(100, 5)
    optimizer = torch.optim.Adam(net.parameters(), 0.1)
    for _ in range(300):
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(net(seen), labels[:300]).backward()
        optimizer.step()
    with torch.no_grad():
        before_seen, before_new = net(seen), net(new)
        net.weight += 0.2 * net.weight.std() * torch.randn_like(net.weight)
        after_seen, after_new = net(seen), net(new)
    true_drop = 100 * np.subtract(*(average_precision_score(labels[300:], x) for x in (before_new, after_new)))
    as_if_unseen, as_seen = (
        expected_map_drop(after_seen, before_seen, torch.full((300,), is_seen), 1.0) for is_seen in (False, True)
    )
    assert as_if_unseen.at_most(0.9) < true_drop < as_seen.at_most(0.9)
