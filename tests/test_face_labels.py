"""Label files as people have them, and the augmentation of faces."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from lib.detection import Faces, MultiBoxLoss
from lib.detection.augment import MEAN, coloured, cropped, mirrored
from lib.detection.labels.reading import read_labels
from lib.models import PriorBox
from lib.utils import UserError

POINTS = [12, 22, 18, 22, 15, 25, 13, 28, 17, 28]
TRIPLES = "12 22 0 18 22 0 15 25 1 13 28 0 17 28 0"
MARKED, BARE = [10, 20, 20, 30, *POINTS, 1], [10, 20, 20, 30, *[-1] * 11]


def augmented(picture, faces, size, seed, plain=False):
    """One whole training view, as a worker and the device make it between them."""
    pixels, faces, colouring = cropped(picture, faces, size, seed, plain)
    batch = coloured(torch.from_numpy(pixels).permute(2, 0, 1)[None], torch.tensor([colouring], dtype=torch.float32))
    return batch[0].permute(1, 2, 0), torch.from_numpy(faces)


def read(text, name="label.txt", **options):
    Path(name).write_bytes(text.encode())
    return {picture.name: picture.faces.tolist() for picture in read_labels(name, **{"need_pictures": False} | options)}


def test_every_form_of_row_and_file_reads_alike_and_gives_a_finite_loss():
    text = f"\ufeff# my event\\a b.JPG \r\n10\t20\t10 10 {TRIPLES} 0.9\r\n\r\n10 20 10 10 {TRIPLES}\r\n1e1 20 10 10\r\n"
    text += f"10 20 10 10 {' -1.0' * 16}\r\n10 20 10 10 {' '.join(map(str, POINTS))}\r\n"
    text += "#./none.jpg\r\n# odd.jpg\r\n0 0 6 6\r\n5 5 0 9\r\n9 9 -3 4\r\n-20 -20 40 40\r\n500 500 10 10"
    pictures = read(text)
    assert list(pictures) == ["my event/a b.JPG", "none.jpg", "odd.jpg"]
    assert pictures["my event/a b.JPG"] == [MARKED, MARKED, BARE, BARE, MARKED]
    assert [len(faces) for faces in pictures.values()] == [5, 0, 5]
    for faces in (torch.tensor(rows).view(-1, 15) for rows in pictures.values()):
        for batch in (faces, augmented(Image.new("RGB", (64, 48)), faces.numpy(), 64, 0)[1]):
            raw = torch.randn(1, 168, 16, requires_grad=True)
            total = sum(MultiBoxLoss(PriorBox())(raw, Faces.of([batch]), 64, 64))
            assert total > 0
            assert torch.autograd.grad(total, raw)[0].isfinite().all()


def test_widers_own_file_is_read_where_its_archives_put_it():
    Path("WIDER_val/images/0--Parade").mkdir(parents=True)
    Path("wider_face_split").mkdir()
    for name in "abc":
        Path(f"WIDER_val/images/0--Parade/{name}.jpg").touch()
    text = (
        "0--Parade/a.jpg\n0\n0 0 0 0 0 0 0 0 0 0 \n0--Parade/b.jpg\n0\n0--Parade/c.jpg\n1\n10 20 10 10 2 0 0 0 0 0 \n"
    )
    pictures = read(text, "wider_face_split/wider_face_val_bbx_gt.txt", need_pictures=True)
    assert pictures == {"0--Parade/a.jpg": [], "0--Parade/b.jpg": [], "0--Parade/c.jpg": [BARE]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# a.jpg\n1 2 3 4\n\n1 2 3\n", "label.txt, line 4: .* not 3 numbers"),
        ("# a.jpg\r\n1,5 2 3 4", "line 2: '1,5' is not a number"),
        ("# a.jpg\n1 2 nan 4", "line 2: 'nan'"),
        ("1 2 3 4\n", "line 1: expected `# picture`"),
        ("a.jpg\n2\n1 2 3 4\n", "line 1: a.jpg should have 2 faces"),
        ("\n", "names no pictures"),
        ("# a.jpg\n# b.jpg\n", "2 of the pictures .* a.jpg, b.jpg"),
    ],
)
def test_a_wrong_label_file_is_explained(text, message):
    with pytest.raises(UserError, match=message):
        read(text, need_pictures=True)


@given(st.lists(st.sampled_from(["#", "# a", "a.jpg", "0", "2", "1 2 3 4", "1 2", "inf 1 1 1", "", "\0", "²", "# ."])))
def test_any_lines_are_read_or_refused(tmp_path_factory, lines):
    path = tmp_path_factory.getbasetemp() / "fuzzed.txt"
    try:
        fine = all(len(row) == 15 for rows in read("\n".join(lines), path).values() for row in rows)
    except UserError as error:
        fine = str(path) in str(error)
    assert fine


def test_a_mirror_swaps_the_eyes_and_the_corners_of_the_mouth():
    faces = np.array([[10, 20, 20, 30, 12, 21, 18, 22, 14, 25, 13, 28, 19, 29, 1]], np.float32)
    assert mirrored(faces, 100).tolist() == [[80, 20, 90, 30, 82, 22, 88, 21, 86, 25, 81, 29, 87, 28, 1]]


@pytest.mark.parametrize("seed", range(12))
def test_boxes_and_points_follow_the_pixels(seed):
    picture = Image.new("RGB", (300, 200))
    ImageDraw.Draw(picture).rectangle((100, 60, 149, 119), fill="white")
    ImageDraw.Draw(picture).rectangle((106, 71, 113, 78), fill="black")
    row = [100, 60, 150, 120, 110, 75, 140, 80, 125, 90, 115, 105, 135, 105, 1]
    pixels, (face,) = augmented(picture, np.array([row], np.float32), 128, seed)
    bright = pixels[..., 1] > pixels[..., 1].float().aminmax().max * 0.7
    ys, xs = bright.nonzero().T
    assert [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1] == pytest.approx(face[:4].tolist(), abs=1.5)
    eyes = face[4:8].view(2, 2)
    x, y = eyes[eyes[:, 1].argmin()].long()  # the higher eye is the dark spot, whichever side it is on now
    assert not bright[y, x]
    assert eyes[0, 0] < eyes[1, 0]


def test_a_face_that_no_square_holds_gets_the_whole_picture_padded_with_the_mean():
    faces = np.array([[0, 0, 190, 50, *[-1] * 11]], np.float32)
    pixels, (face,) = augmented(Image.new("RGB", (200, 100)), faces, 100, 0, plain=True)
    assert (pixels[49, 0].tolist(), tuple(pixels[50, 0].tolist())) == ([0, 0, 0], MEAN)
    assert (face[:4].tolist(), face[14]) == ([0, 0, 95, 25], -1)
