"""The same faces in WIDER's, COCO's, YOLO's and Pascal VOC's format, in the layouts that labelling tools write."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import CPU, in_process, refused
from PIL import Image

from lib.data import BatchSpec
from lib.detection import FaceBatches, FaceSpec, load_faces, score_files
from lib.detection.labels.reading import read_labels
from lib.utils import UserError, warnings_so_far

SIZES = {"b 2": (131, 97), "a.1": (90, 120), "empty": (70, 70)}
POINTS = [(30.5, 40.25), (50.0, 41.0), (40.0, 50.0), (33.0, 60.0), (48.0, 61.125)]
FACES = {"b 2": [((20, 25, 41, 47), POINTS), ((80, 3, 17, 23), None)], "a.1": [((7, 61, 33, 39), None)], "empty": []}
ROWS = {
    "a.1": [[7, 61, 40, 100, *[-1] * 11]],
    "b 2": [[20, 25, 61, 72, *np.ravel(POINTS), 1], [80, 3, 97, 26, *[-1] * 11]],
    "empty": [],
}


def save(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def pictures(folder):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, (width, height) in SIZES.items():
        noise = np.random.default_rng(width).integers(0, 256, (height, width, 3), np.uint8)
        Image.fromarray(noise).save(Path(folder, f"{name}.png"))


def wider(path):
    lines = []
    for name, faces in FACES.items():
        lines += [f"# {name}.png", *(" ".join(map(str, [*box, *np.ravel(points or [])])) for box, points in faces)]
    save(path, "\n".join(lines))


def coco(path, prefix="", change=lambda content: None):
    content = {"images": [], "annotations": [], "categories": [{"id": 0, "name": "faces"}, {"id": 1, "name": "face"}]}
    for number, (name, (width, height)) in enumerate(SIZES.items()):
        content["images"].append({"id": number, "file_name": f"{prefix}{name}.png", "width": width, "height": height})
        for box, points in FACES[name]:
            keypoints = [value for point in points for value in (*point, 2)] if points else [0] * 15
            content["annotations"].append({"image_id": number, "category_id": 1, "bbox": box, "keypoints": keypoints})
    change(content)
    save(path, json.dumps(content, indent=1))


def yolo(folder, visibility=True):
    for name, (width, height) in SIZES.items():
        lines = []
        for (x, y, w, h), points in FACES[name]:
            words = [f"0 {(x + w / 2) / width:.6f} {(y + h / 2) / height:.6f} {w / width:.6f} {h / height:.6f}"]
            words += [f"{px / width:.6f} {py / height:.6f}" + " 2" * visibility for px, py in points or ()]
            lines.append(" ".join(words + ["0 0 0" if visibility else "-1 -1"] * 5 * (not points)))
        if lines:
            save(f"{folder}/{name}.txt", "\n".join(lines))


def voc(folder, inside=""):
    for name, (width, height) in SIZES.items():
        objects = "".join(
            f"<object><name>face</name>{inside * (x == 80)}<part><bndbox><xmin>1</xmin></bndbox></part>\n"
            f"<bndbox><xmin>{x}</xmin><ymin>{y}.0</ymin><xmax>{x + w}</xmax><ymax>{y + h}</ymax></bndbox></object>"
            for (x, y, w, h), _ in FACES[name]
        )
        size = f"<size><width>{width}</width><height>{height}</height></size>"
        if objects:
            save(f"{folder}/{name}.xml", f'<?xml version="1.0"?>\n<annotation>{size}{objects}</annotation>')


def listing(path, form):
    save(path, "\n".join(form.format(name) for name in SIZES))


def elsewhere(folder):
    """A picture of another split."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (9, 9)).save(Path(folder, "other.png"))


POSE = "path: ../datasets/faces\ntrain: images/train\nval: images/val\ntest:\nkpt_shape: [5, 3]\nnames:\n  0: face\n"
# What makes a data set in d/, and the paths by which a user may name its labels.
LAYOUTS = {
    "wider": (lambda: (pictures("d/images"), wider("d/label.txt")), "d", "d/label.txt"),
    "coco": (lambda: (pictures("d/images"), coco("d/faces.json")), "d", "d/faces.json"),
    "coco of Label Studio": (lambda: (pictures("d/images"), coco("d/result.json", "images\\")), "d"),
    "coco of Roboflow": (
        lambda: (pictures("d/train"), coco("d/train/_annotations.coco.json"), elsewhere("d/valid")),
        *("d", "d/train"),
    ),
    "coco of CVAT": (
        lambda: (
            *(pictures("d/images/train"), coco("d/annotations/instances_train.json")),
            *(pictures("d/images/val"), coco("d/annotations/instances_val.json", "wrong")),
        ),
        *("d", "d/annotations/instances_train.json"),
    ),
    "yolo": (
        lambda: (
            pictures("d/images"),
            yolo("d/labels", False),
            save("d/classes.txt", "face\n"),
            save("d/notes.json", "{}"),
        ),
        *("d", "d/images", "d/labels"),
    ),
    "yolo of LabelImg": (lambda: (pictures("d"), yolo("d"), save("d/classes.txt", "face\n")), "d"),
    "yolo of Ultralytics": (
        lambda: (
            pictures("d/images/train"),
            yolo("d/labels/train"),
            elsewhere("d/images/val"),
            save("d/faces.yaml", POSE),
        ),
        *("d", "d/faces.yaml", "d/images/train", "d/labels/train"),
    ),
    "yolo with splits and no yaml": (
        lambda: (pictures("d/images/train"), yolo("d/labels/train"), elsewhere("d/images/val")),
        "d",
    ),
    "yolo of Roboflow": (
        lambda: (
            *(pictures("d/train/images"), yolo("d/train/labels")),
            save("d/data.yaml", "train: ../train/images\nval: ../valid/images\nnc: 1\nnames: ['face']\n"),
        ),
        *("d", "d/train"),
    ),
    "yolo of CVAT": (
        lambda: (
            *(pictures("d/obj_train_data"), yolo("d/obj_train_data"), save("d/obj.names", "face")),
            listing("d/train.txt", "data/obj_train_data/{}.png"),
        ),
        *("d", "d/train.txt", "d/obj_train_data"),
    ),
    "voc": (lambda: (pictures("d/JPEGImages"), voc("d/Annotations")), "d", "d/Annotations", "d/JPEGImages"),
    "voc with image sets": (
        lambda: (
            *(pictures("d/JPEGImages"), elsewhere("d/JPEGImages"), voc("d/Annotations")),
            listing("d/ImageSets/Main/train.txt", "{}"),
        ),
        *("d", "d/ImageSets/Main/train.txt"),
    ),
    "voc with splits": (
        lambda: (pictures("d/images/train"), voc("d/annotations/train"), elsewhere("d/images/val")),
        *("d", "d/images/train", "d/annotations/train"),
    ),
    "voc of LabelImg": (lambda: (pictures("d"), voc("d")), "d"),
}


def save_as_on_windows(folder):
    for path in sorted(Path(folder).rglob("*.*")):
        if path.suffix != ".png":
            path.write_bytes(("\ufeff\r\n" + path.read_text().replace("\n", "\r\n\r\n") + "\r\n").encode())
        path.rename(path.with_suffix(path.suffix.upper()))


def rows_of(path, **options):
    return {Path(one.name).stem: one.faces.tolist() for one in read_labels(path, **options)}


@pytest.fixture(autouse=True)
def no_earlier_warnings():
    warnings_so_far(forget=True)


@pytest.mark.parametrize("saved_again", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_faces(layout, saved_again):
    make, *paths = LAYOUTS[layout]
    make()
    if saved_again:
        save_as_on_windows("d")
    wanted = {name: [[*row[:4], *[-1] * 11] if "voc" in layout else row for row in rows] for name, rows in ROWS.items()}
    for path in map(Path, paths):
        assert rows_of(path.with_suffix(path.suffix.upper()) if saved_again else path) == wanted
    assert not warnings_so_far()


def test_the_four_formats_give_the_same_first_batch_and_the_same_ap():
    save("found/b 2.txt", "b 2\n2\n20 25 41 47 0.9\n0 80 10 10 0.8\n")
    save("found/a.1.txt", "a.1\n1\n7 61 33 39 0.7\n")
    save("found/empty.txt", "empty\n1\n5 5 20 20 0.1\n")
    batches = []
    for layout in ("wider", "coco", "yolo", "voc"):
        shutil.rmtree("d", ignore_errors=True)
        LAYOUTS[layout][0]()
        pixels, faces = next(FaceBatches(load_faces(FaceSpec(["d"], workers=0), 64, CPU), BatchSpec(3)).epoch(0))
        batches.append((pixels, faces.rows[:, :4]))
        # Of three faces, one is found at precision 1 and one at 2/3.
        assert score_files("found", None, "d")(Path())["ap"] == pytest.approx(100 * (1 + 2 / 3) / 3)
    assert len(batches[0][1])
    for batch in batches[1:]:
        torch.testing.assert_close(batch, batches[0], rtol=0, atol=0)


def test_training_pictures_are_not_taken_for_a_missing_validation_split():
    LAYOUTS["voc with image sets"][0]()
    with pytest.raises(UserError, match="has no list for val"):
        read_labels("d", split="val")
    pictures("e/images/train")
    elsewhere("e/images/val")
    voc("e/annotations")
    with pytest.raises(UserError, match="has splits, and e/images/val has no labels of its own"):
        read_labels("e", split="val")


def test_a_difficult_face_and_a_crowd_neither_help_nor_hurt():
    save("found/b 2.txt", "b 2\n3\n80 3 17 23 0.9\n85 5 6 6 0.85\n20 25 41 47 0.8\n")
    save("found/a.1.txt", "a.1\n1\n7 61 33 39 0.7\n")
    pictures("d/images")
    coco("d/faces.json", change=lambda content: content["annotations"][1].update(iscrowd=1))
    assert score_files("found", None, "d")(Path())["ap"] == pytest.approx(100)
    assert len(rows_of("d")["b 2"]) == 1
    Path("d/faces.json").unlink()
    voc("d/Annotations", "<difficult>1</difficult>")
    assert score_files("found", None, "d")(Path())["ap"] == pytest.approx(100 * 2 / 3)  # the small box is false


def test_several_categories_need_a_choice_in_training_scoring_and_pruning(stored):
    pictures("d/images")
    yolo("d/labels")
    save("d/labels/empty.txt", "1 0.5 0.5 0.5 0.5\n")
    assert rows_of("d", categories=["0"]) == ROWS
    save("d/classes.txt", "Face\ncar\n")
    shutil.copytree("d", "e")
    for path in Path("e/images").iterdir():
        Image.open(path).rotate(180).save(path)
    flags = (
        "--init",
        stored / "detector",
        "--labels",
        "d",
        "--evaluate",
        "e",
        "--val-fraction",
        0,
        "--epochs",
        1,
        "--batch-size",
        3,
    )
    assert "Face (3), car (1); say which are faces with --categories" in refused("train_retinaface.py", *flags)
    assert "did you mean Face?" in refused("train_retinaface.py", *flags, "--categories", "Faec")
    for script in (("train_retinaface.py",), ("prune.py", "gradual", "--sparsity", 0.5)):
        assert in_process(*script, *flags, "--categories", "face")["test_images"] == 3
        assert "3 training pictures with 3 faces" in Path("run/log.txt").read_text()
        shutil.rmtree("run")
    shutil.rmtree("d/labels")
    save("d/labels/empty.txt", "1 0.5 0.5 0.5 0.5\n")
    with pytest.raises(UserError, match="several categories"):  # its cars are not taken for faces
        read_labels("d")


def test_keypoints_are_put_in_order_by_their_names_or_left_out_with_a_warning():
    def renamed(names, order):
        def change(content):
            content["categories"][1]["keypoints"] = names
            content["annotations"][0]["keypoints"] = [value for index in order for value in (*POINTS[index], 1)]

        return change

    pictures("d/images")
    coco("d/a.json", change=renamed(["nose", "right_eye", "left_eye", "mouth_left", "mouth_right"], [2, 1, 0, 3, 4]))
    assert rows_of("d") == ROWS
    assert not warnings_so_far()
    coco("d/a.json", change=renamed(["1", "2", "3", "4", "5"], [1, 0, 2, 4, 3]))
    assert rows_of("d") == ROWS
    assert "swapped" in warnings_so_far()[-1]
    for names, order in ((["nose", "left_eye", "right_eye", "left_ear", "right_ear"], range(5)), ([], [0] * 17)):
        coco("d/a.json", change=renamed(names, order))
        assert rows_of("d")["b 2"][0] == [*ROWS["b 2"][0][:4], *[-1] * 11]
    assert len(warnings_so_far()) == 3


def test_shares_are_of_the_upright_picture_and_pixels_for_another_size_are_refused():
    pictures("d/images")
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (120, 90)).save("d/images/a.1.png", exif=exif)
    yolo("d/labels")
    coco("d/a.json")
    assert rows_of("d/labels") == rows_of("d/a.json") == ROWS
    with pytest.raises(UserError, match="several sets of labels"):
        read_labels("d")
    Image.new("RGB", (45, 60)).save("d/images/a.1.png")
    with pytest.raises(UserError, match="is 45x60, and its labels are for 90x120; was it resized"):
        read_labels("d/a.json")


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("labels/a.1.txt", "0 20 30 10 10", "line 1: YOLO's `x y w h` are shares"),
        ("labels/a.1.txt", "\n0 .1 .1 .2 .1 .2 .3 .1", "line 2: 8 numbers are no polygon, and no box"),
        ("labels/a.1.txt", "0 0,5 0,5 0,1 0,1", "line 1: expected the numbers"),
        ("labels/gone.txt", "0 .5 .5 .1 .1", "are not in d/images: gone.txt"),
        ("a.json", '{"images": [{"id": 1, "file_name": "gone.png"}]}', "are not in d/images: gone.png"),
        ("a.json", '{"images": [{"id": 1, "file_name": "a', "not valid JSON"),
        (
            "a.json",
            '{"images": [{"id": 1, "file_name": "empty.png"}], "annotations": [{"image_id": 1}]}',
            "^d/a.json is not in COCO's format: .*bbox is missing",
        ),
        ("Annotations/a.1.xml", "<annotation><object>", "not valid XML"),
        ("Annotations/a.1.xml", "<annotation><object/></annotation>", "<bndbox/xmin> should be a number"),
        ("annotations.xml", "<annotations/>", "export the labels as"),
        ("notes.txt", "to do", "has no labels"),
    ],
)
def test_a_mistake_is_named(name, text, cause):
    pictures("d/images")
    save(f"d/{name}", text)
    with pytest.raises(UserError, match=cause):
        read_labels("d")


@pytest.mark.parametrize("extension", ["tiff", "jpg"])
def test_yolo_boxes_are_of_the_upright_picture(extension):
    exif = Image.Exif()
    exif[0x0112] = 6  # stored 100 wide and 40 high, and shown turned by a quarter
    Path("set/images").mkdir(parents=True)
    Image.new("RGB", (100, 40)).save(f"set/images/a.{extension}", exif=exif)
    save("set/labels/a.txt", "0 0.5 0.25 0.5 0.1")
    assert read_labels("set")[0].faces[0, :4].tolist() == pytest.approx([10, 20, 30, 30])


@pytest.mark.parametrize("vertices", [3, 4, 7, 12])
def test_a_yolo_polygon_is_its_bounding_box(vertices):
    Path("set/images").mkdir(parents=True)
    Image.new("RGB", (100, 100)).save("set/images/a.png")
    angles = 2 * np.pi * np.arange(vertices) / vertices
    points = np.stack([0.5 + 0.2 * np.cos(angles), 0.4 + 0.3 * np.sin(angles)], 1)
    save("set/labels/a.txt", " ".join(map(str, [0, *points.ravel()])))
    (face,) = read_labels("set")[0].faces
    assert face.tolist() == pytest.approx([*100 * points.min(0), *100 * points.max(0), *[-1] * 11], abs=0.01)


@pytest.mark.parametrize(
    "path", ["/content/faces-1/train/images", "faces-1/train/images", r"D:\work\faces\train\images"]
)
def test_a_data_file_from_another_machine_finds_the_folder_beside_it(path):
    pictures("set/train/images")
    yolo("set/train/labels")
    save("set/data.yaml", f"train: {path}\nnames: [face]\n")
    assert sum(len(picture.faces) for picture in read_labels("set/data.yaml")) == 3
    save("set/data.yaml", f"train: {path}\nnames:\n  0:\n  1: face\n")
    with pytest.raises(UserError, match="name"):
        read_labels("set/data.yaml")
