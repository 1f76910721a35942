"""Pictures with their faces drawn in, and `--detect`'s files."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from torch import Tensor

from .. import distributed
from ..data import Unreadable, open_picture
from ..models import Detector
from ..utils import Figures, atomic, log, write_json
from .batches import Faces
from .inference import detect, map_pictures

# The left eye, the right eye, the nose, and the mouth's left and right corners, as seen in the picture.
POINT_COLOURS = ("red", "yellow", "magenta", "lime", "cyan")
MAX_SHOWN = 16


def _draw(picture: Image.Image, box: Sequence[float], points: Sequence[float], text: str = "") -> None:
    pen, line = ImageDraw.Draw(picture), max(1, round(max(picture.size) / 600))
    pen.rectangle(list(box), outline="lime", width=line)
    for x, y, colour in zip(points[::2], points[1::2], POINT_COLOURS, strict=False):
        pen.ellipse([x - line, y - line, x + line, y + line], fill=colour)
    pen.text((box[0], box[1]), text, "white", anchor="ld", font_size=7 + 3 * line, stroke_width=1, stroke_fill="black")


def with_boxes(picture: Image.Image, rows: np.ndarray, marked: np.ndarray, side: int) -> Image.Image:
    """Return the picture at so many pixels, with predictions drawn in: in green, and the `marked` ones in red."""
    scale = side / max(picture.size)
    picture = picture.resize((max(1, round(scale * picture.width)), max(1, round(scale * picture.height))))
    for predictions, colour in ((rows, "lime"), (marked, "red")):
        for x, y, width, height in (scale * predictions[:, :4]).tolist():
            ImageDraw.Draw(picture).rectangle((x - 1, y - 1, x + width + 1, y + height + 1), outline=colour, width=2)
    return picture


def draw_batch(images: Tensor, faces: Faces, path: Path) -> None:
    """Save a sheet of a training batch's first pictures, with their labels drawn in."""
    count, size = min(len(images), MAX_SHOWN), images.shape[-1]
    columns = math.ceil(math.sqrt(count))
    sheet = Image.new("RGB", (columns * size, math.ceil(count / columns) * size))
    for index in range(count):
        picture = Image.fromarray((255 * images[index]).round().byte().permute(1, 2, 0).cpu().numpy())
        for row in faces[index : index + 1].rows.tolist():
            _draw(picture, row[:4], row[4:14] if row[14] > 0 else ())
        sheet.paste(picture, (index % columns * size, index // columns * size))
    with atomic(path) as file:
        sheet.save(file, "PNG")


def detect_and_draw(
    model: Detector, paths: Sequence[str], test_scale: str, least_score: float, folder: Path
) -> Figures:
    """Write the drawn pictures and detections.json. All ranks must call it."""
    unreadable = Unreadable()
    find_faces = partial(detect, model, test_scale=test_scale, least_score=least_score)
    found = map_pictures([*map(Path, paths)], find_faces, unreadable)

    def draw(index: int) -> Figures:
        picture, faces = open_picture(paths[index]), []
        for row in found[index].tolist():
            _draw(picture, row[:4], row[5:], f"{row[4]:.2f}")
            faces.append({"box": row[:4], "score": row[4], "landmarks": np.reshape(row[5:], (5, 2)).tolist()})
        drawn = f"drawn/{index + 1:0{len(str(len(paths)))}}-{Path(paths[index]).stem[:50]}.jpg"  # names may repeat
        (folder / "drawn").mkdir(exist_ok=True)
        with atomic(folder / drawn) as file:
            picture.save(file, "JPEG", quality=92)
        return {"path": paths[index], "drawn": drawn, "width": picture.width, "height": picture.height, "faces": faces}

    pictures = distributed.on_main(lambda: [draw(index) for index in found])
    distributed.on_main(lambda: write_json(folder / "detections.json", pictures))
    for picture in pictures:
        log(f"{picture['path']}\t{len(picture['faces'])} face(s)")
    log(f"the drawn pictures and detections.json are in {folder}")
    counts = {"images": len(pictures), "faces": sum(len(picture["faces"]) for picture in pictures)}
    return counts | {"unreadable_images": len(unreadable.reasons), "test_scale": test_scale}
