"""Labels in a table, in the layouts that people publish."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import CPU, in_process, picture, refused, result

from lib.checkpoint import load_model
from lib.data import ColumnSpec, DataSpec, is_multilabel, load_data
from lib.utils import UserError, warnings_so_far

COLOURS = {"red": (220, 30, 30), "blue": (30, 30, 220), "sea green": (30, 220, 130)}
NAMES = list(COLOURS)
COUNT = 60
FRESH = ("--model", "lenet300", "--image-size", 8, "--epochs", 3, "--batch-size", 16, "--lr", 0.01)


def colour(number):
    return NAMES[number % 3]


def write_pictures(pattern, numbers=range(COUNT), seed=0):
    for number in numbers:
        (path := Path(pattern.format(number, 1 + number % 2))).parent.mkdir(parents=True, exist_ok=True)
        picture(COLOURS[colour(number)], seed + number).save(path)


def write_table(path, header, row, numbers=range(COUNT)):
    Path(path).write_text("\n".join([header, *map(row, numbers)]) + "\n", encoding="utf-8")


def loaded(dataset="data", multilabel=False, **columns):
    spec = DataSpec(str(Path(dataset).absolute()), columns=ColumnSpec(**columns), multilabel=multilabel, workers=0)
    return load_data(spec, CPU)


def labels_of(data):
    """Each picture's label or labels, by its number."""
    found = {}
    for split in filter(None, (data.train, data.val, data.test)):
        for place in range(len(split)):
            label = split.label(place)
            named = {data.classes[n] for n in np.flatnonzero(label)} if np.ndim(label) else data.classes[label]
            found[int(Path(split.name(place)).stem)] = named
    return found


RIGHT = {number: colour(number) for number in range(COUNT)}


def numbers_in(split):
    return {int(Path(split.name(place)).stem) for place in range(len(split))}


def test_a_medical_table_labels_pictures_in_parts_and_keeps_each_patient_on_one_side():
    write_pictures("data/part_{1}/{0}.png")
    write_table("data/metadata.csv", "image_id,patient,dx,dx_type,age", lambda n: f"{n},{n // 3},{colour(n)},histo,{n}")
    for dataset in ("data", "data/metadata.csv"):
        assert labels_of(data := loaded(dataset)) == RIGHT
        assert not {n // 3 for n in numbers_in(data.train)} & {n // 3 for n in numbers_in(data.test)}
    divided = loaded(group_column=["none"])
    assert {n // 3 for n in numbers_in(divided.train)} & {n // 3 for n in numbers_in(divided.test)}
    found = in_process("train_cifar.py", "--dataset", "data/metadata.csv", *FRESH)
    assert (found["top1"], found["test_images"]) == (100, 3 * found["test_groups"])
    assert found["top1_low"] == pytest.approx(100 * 0.3554 / 2, abs=0.01)  # the Poisson limit for two groups


@pytest.mark.parametrize("folders", [("train_images", "test_images"), ("train", "test")])
def test_kaggles_table_names_pictures_without_extensions_beside_an_unlabelled_test(folders):
    write_pictures(f"data/{folders[0]}/{{0}}.png")
    write_pictures(f"data/{folders[1]}/{{0}}.png", range(9), seed=100)
    write_table("data/train.csv", ",id_code,diagnosis", lambda n: f"{n},{n},{n % 3 * 5}")
    write_table("data/test.csv", "id_code", str, range(9))
    write_table("data/sample_submission.csv", "id_code,diagnosis", lambda n: f"{n},0", range(9))
    for data in map(loaded, ("data", "data/train.csv")):
        assert data.classes == ["0", "5", "10"]
        assert labels_of(data) == {n: str(n % 3 * 5) for n in range(COUNT)}
        assert {Path(data.test.name(place)).parent.name for place in range(len(data.test))} == {folders[0]}


@pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl"])
def test_the_hubs_tables_lie_in_each_split(name):
    for split, numbers in (("train", range(42)), ("validation", range(42, 51)), ("test", range(51, COUNT))):
        write_pictures(f"data/{split}/{{0}}.png", numbers)
        rows = [{"file_name": f"{n}.png", "label": colour(n), "text": f"picture {n}"} for n in numbers]
        lines = ["file_name,label,text", *(",".join(row.values()) for row in rows)]
        Path("data", split, name).write_text("\n".join(map(json.dumps, rows) if "json" in name else lines))
    assert labels_of(data := loaded()) == RIGHT
    assert (numbers_in(data.val), numbers_in(data.test)) == ({*range(42, 51)}, {*range(51, COUNT)})
    in_process("train_cifar.py", "--dataset", "data", *FRESH, "--out", "model")
    assert in_process("train_cifar.py", "--init", "model", "--evaluate", "data/test")["top1"] == 100


@pytest.mark.parametrize("odd", ["trian", ""])
def test_a_column_of_splits_with_an_unknown_value_is_refused(odd):
    write_pictures("data/images/{0}.png")
    splits = [odd, *["train"] * 44, *["test"] * 15]
    write_table("data/labels.csv", "file,label,split", lambda n: f"{n}.png,{colour(n)},{splits[n]}")
    with pytest.raises(UserError, match=f"also has '{odd}'"):
        loaded()


def test_a_column_of_splits_is_followed_and_a_patient_on_both_sides_is_not_scored():
    write_pictures("data/images/{0}.png")
    row = lambda n: f"images\\{n}.png,{colour(n)},{'train' if n < 45 else 'Test'},p{n // 2}"  # noqa: E731
    write_table("data/labels.csv", "path,class,split,Patient ID", row)
    data = loaded()
    assert (numbers_in(data.test), data.seen_test_images) == ({*range(46, COUNT)}, 1)


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("filename, blue, red, even", lambda n: f"{n}.png, {int(n % 3 == 1)}, {int(n % 3 == 0)}, {1 - n % 2}"),
        (
            "id,Finding Labels",
            lambda n: f"{n},{'|'.join(['red', 'blue', ''][n % 3 :][:1] + ['even'] * (1 - n % 2)) or '[]'}",
        ),
        ("id,tags", lambda n: f'{n},"{["red", "blue"][n % 3 :][:1] + ["even"] * (1 - n % 2)}"'),
        ("id,labels", lambda n: f"{n},{' '.join(['red', 'blue'][n % 3 :][:1] + ['even'] * (1 - n % 2)) or '[]'}"),
    ],
)
def test_several_labels_a_picture_imply_the_task(header, row):
    write_pictures("data/train/{0}.png")
    write_table("data/train/_classes.csv", header, row)
    assert is_multilabel("data", ColumnSpec(), ())
    wanted = {n: {*["red", "blue"][n % 3 :][:1], *["even"] * (1 - n % 2)} for n in range(COUNT)}
    assert labels_of(loaded(multilabel=True)) == wanted


def test_one_mark_in_each_row_is_one_class_and_so_is_a_name_with_a_space():
    write_pictures("data/train/{0}.png")
    marks = lambda n: ", ".join([f"{n}.png", *(str(int(colour(n) == name)) for name in NAMES)])  # noqa: E731
    for header, row in ((", ".join(["filename", *NAMES]), marks), ("id,labels", lambda n: f"{n},{colour(n)}")):
        write_table("data/train/_classes.csv", header, row)
        assert not is_multilabel("data", ColumnSpec(), ())
        assert labels_of(loaded()) == RIGHT


def test_an_ambiguous_table_is_refused_with_its_columns_and_a_model_remembers_the_choice():
    write_pictures("data/{0}.png")
    write_table("data/a.csv", "photo,shade,parity", lambda n: f"{n},{colour(n)},{('even', 'odd')[n % 2]}")
    assert "any of the columns shade, parity; give --label-column" in refused("train_cifar.py", "--dataset", "data")
    assert "did you mean shade?" in refused("train_cifar.py", "--dataset", "data", "--label-column", "shades")
    in_process("train_cifar.py", "--dataset", "data", "--label-column", "shade", *FRESH, "--out", "model")
    assert in_process("train_cifar.py", "--dataset", "data", "--init", "model", "--epochs", 0)["top1"] == 100

    write_table("data/a.csv", "first,second,label", lambda n: f"{n}.png,{COUNT - 1 - n}.png,{colour(n)}")
    assert "first, second; give --file-column" in refused("train_cifar.py", "--dataset", "data")
    assert labels_of(loaded(file_column="first")) == RIGHT
    write_table("data/a.csv", "id,label", lambda n: f"{n},{('big', 'small')[n % 2]} {'abc'[n % 3]}")
    assert "--task classifier for one" in refused("train_cifar.py", "--dataset", "data")
    in_process("train_cifar.py", "--dataset", "data", "--task", "classifier", *FRESH)
    assert len(load_model("run").card.classes) == 6


def test_missing_pictures_and_empty_labels_are_named_and_counted():
    write_pictures("data/{0}.png", range(2, COUNT))
    write_table("data/labels.csv", "file,label", lambda n: f"{n}.png,{ {5: '', 6: 'NaN', 7: ' '}.get(n, colour(n)) }")
    assert labels_of(loaded()) == {n: name for n, name in RIGHT.items() if n not in (0, 1, 5, 6, 7)}
    assert [text.rpartition(": ")[2] for text in warnings_so_far()] == ["0.png, 1.png", "5.png, 6.png, 7.png"]
    in_process("train_cifar.py", "--dataset", "data", *FRESH)
    assert (result("run")["missing_images"], result("run")["unlabelled_images"]) == (2, 3)


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(",", ";"),
        lambda text: "sep=\t\n" + text.replace(",", "\t"),
        lambda text: "\n,\n" + text.replace("\n", ",\n\n"),
        lambda text: text.replace(",", " , ").replace(".png", ".PNG"),
        lambda text: text + text,
    ],
)
def test_a_table_as_people_save_it_reads_like_a_clean_one(resave):
    write_pictures("data/{0}.png")
    write_table("clean.csv", "file,label", lambda n: f"{n}.png,{colour(n)}")
    Path("data/LABELS.CSV").write_bytes(resave(Path("clean.csv").read_text()).encode())
    assert labels_of(loaded()) == RIGHT


@pytest.mark.parametrize(
    ("header", "row", "message"),
    [
        ("0.png,red", lambda n: f"{n}.png,{colour(n)}", "add a first line that names the columns"),
        ("Our labels\nfile,label", lambda n: f"{n}.png,{colour(n)}", "names on its first line"),
        ("file,label", lambda n: f"{n}.png,{n / 7}", "which are no classes"),
        ("file,label", lambda n: f"{n}.png,{colour(n).upper() if n == 3 else colour(n)}", "differ only in case"),
        ("file,label", lambda n: f"{n % 59}.png,{colour(n)}", "0.png different labels"),
        ("file,text", lambda n: f"{n}.png,photo{n}", "60 different labels for 60 pictures"),
        ("file,label,label", lambda n: f"{n}.png,a,b", "several columns called label"),
        ("file,label", lambda n: f"x{n}.png,{colour(n)}", "no column of .* names pictures"),
        ("file,label", lambda n: f"{n + 40}.png,{colour(n)}", "40 of the 60 pictures"),
    ],
)
def test_a_faulty_table_is_refused_by_its_fault(header, row, message):
    write_pictures("data/{0}.png")
    write_table("data/labels.csv", header, row)
    with pytest.raises(UserError, match=message):
        loaded()


def test_two_pictures_of_one_name_are_refused_unless_they_are_the_same_or_one_is_a_mask():
    write_pictures("data/images_1/{0}.png")
    write_pictures("data/masks/{0}.png", seed=100)
    shutil.copytree("data/images_1", "data/images_2")
    write_table("data/labels.csv", "id,label", lambda n: f"{n},{colour(n)}")
    assert "images_1" in loaded().train.name(0)
    write_pictures("data/images_2/{0}.png", seed=200)
    with pytest.raises(UserError, match="write each picture's folder"):
        loaded()


def test_class_folders_stay_the_labels_unless_a_table_has_others():
    for number in range(COUNT):
        write_pictures(f"data/{colour(number)}/{{0}}.png", [number])
    Path("data/notes.csv").write_bytes(b"\xff\xfe")
    assert labels_of(loaded()) == RIGHT
    Path("data/notes.csv").unlink()
    write_table("data/info.csv", "file,class_id,subject", lambda n: f"{n}.png,{n % 3},{n // 6}")
    assert labels_of(data := loaded()) == RIGHT
    assert not {n // 6 for n in numbers_in(data.train)} & {n // 6 for n in numbers_in(data.test)}
    write_table("data/info.csv", "file,label", lambda n: f"{n}.png,{n % 2}")
    with pytest.raises(UserError, match="--label-column none for the folders"):
        loaded()
    assert labels_of(loaded(label_column=["none"])) == RIGHT
    assert loaded(label_column=["label"]).classes == ["0", "1"]
