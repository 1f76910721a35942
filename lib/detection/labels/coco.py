"""Reading COCO's JSON (Lin et al. 2014), as CVAT, Label Studio, Roboflow and COCO itself lay it out."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, FiniteFloat

from ...data import each_picture
from ...utils import UserError, read_json, read_text, warn
from ...utils.validation import validate
from .objects import Object, Scene, faces_of
from .pictures import MAX_MEGABYTES, LabelledPicture, PictureFolder, child, refuse_missing

Id = Annotated[str, Field(coerce_numbers_to_str=True)]
FACE_PARTS = ("eye", "eye", "nose", "mouth", "mouth")


class _Image(BaseModel):
    id: Id
    file_name: str
    width: float | None = None
    height: float | None = None


class _Annotation(BaseModel):
    image_id: Id
    category_id: Id = "face"
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]  # x, y, w, h
    keypoints: list[FiniteFloat] | None = None  # x, y and a visibility for each, which is 0 if it is not labelled
    iscrowd: bool | None = False


class _Category(BaseModel):
    id: Id
    name: Id
    keypoints: list[Id] | None = None


class _Coco(BaseModel):
    images: list[_Image]
    annotations: list[_Annotation] = []
    categories: list[_Category] = []


def is_coco(path: Path) -> bool:
    """Return whether a JSON file is meant as COCO labels, and not as a tool's notes."""
    text = read_text(path, MAX_MEGABYTES)
    return all(f'"{key}"' in text for key in ("images", "file_name"))


def _pictures_root(path: Path) -> Path:
    """The first of the usual places that has pictures. `instances_val.json` is for the subset `val`."""
    bases = [path.parent, *([path.parent.parent] if path.parent.name.lower() == "annotations" else [])]
    subset = path.stem.rpartition("_")[2].lower()
    for base in bases:
        images = child(base, "images")
        for folder in (images and child(images, subset), child(base, subset), images, child(base, "data"), base):
            if folder and any(each_picture(folder)):
                return folder
    return path.parent / "images"


def _keypoint_order(category: _Category, source: Path) -> list[int] | None:
    """Where the eyes, the nose and the mouth's corners are among five named keypoints. Empty if they are others."""
    names = [re.sub("lips?", "mouth", name.lower()) for name in category.keypoints or ()]
    if len(names) != 5 or not any(part in name for name in names for part in FACE_PARTS):
        return None
    left_first = sorted(range(5), key=lambda index: "right" in names[index])
    order = [index for part in dict.fromkeys(FACE_PARTS) for index in left_first if part in names[index]]
    if len(order) == 5 and all(part in names[index] for part, index in zip(FACE_PARTS, order, strict=True)):
        return order
    warn(f"the keypoints of {category.name} in {source} are not the eyes, nose and mouth, and are not used")
    return []


def read_coco(path: Path, categories: Sequence[str] | None, need_pictures: bool = True) -> list[LabelledPicture]:
    """Read a COCO file. A picture that it lists with no annotation has no face."""
    coco = validate(_Coco, read_json(path, MAX_MEGABYTES), f"{path} is not in COCO's format")
    folder, scenes, missing = PictureFolder(_pictures_root(path)), {}, []
    for image in coco.images:
        if image.id in scenes:
            raise UserError(f"{path}: two images have the id {image.id}")
        name, size = image.file_name.replace("\\", "/"), (image.width or 0, image.height or 0)
        found = folder.find(name)
        missing += [] if found else [name]
        scenes[image.id] = Scene(found or folder.root / name, folder.name_of(found) if found else name, size=size)
    refuse_missing(missing if need_pictures else [], path, folder.root)

    names = {category.id: category.name for category in coco.categories}
    orders = {category.id: _keypoint_order(category, path) for category in coco.categories}
    for number, one in enumerate(coco.annotations, 1):
        if one.image_id not in scenes:
            raise UserError(
                f"{path}: annotation {number} is for the image {one.image_id}, which the file does not list"
            )
        values, (x, y, width, height) = one.keypoints or [], one.bbox
        if len(values) % 3:
            raise UserError(f"{path}: annotation {number} needs x, y and a visibility for each of its keypoints")
        points = [(values[i], values[i + 1]) if values[i + 2] > 0 else None for i in range(0, len(values), 3)]
        if len(points) == 5 and (order := orders.get(one.category_id)) is not None:
            points = [points[index] for index in order]
        category, corners = names.get(one.category_id, one.category_id), (x, y, x + width, y + height)
        scenes[one.image_id].objects.append(Object(category, corners, points, is_crowd=bool(one.iscrowd)))
    return faces_of(list(scenes.values()), names.values(), categories, path)
