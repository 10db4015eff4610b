import csv
import os

import numpy as np
import pytest

from perception.data.frames import FolderFrames
from perception.data.photos import list_adaptation_photos
from perception.errors import UserError
from perception.formats.image_folders import read_image_folder, read_labels
from perception.formats.images import write_image


@pytest.fixture
def folder(tmp_path):
    for name in ("a.png", "b.png"):
        write_image(tmp_path / "images" / name, np.zeros((96, 128, 3), np.uint8))
    return tmp_path


@pytest.mark.parametrize(
    "content",
    [
        b"file,x,y\nimages/a.png,1.5,-2\nimages/b.png,,4\n",
        b"\xef\xbb\xbfFile; x; y;\r\na.png;1,5;\xe2\x88\x922;\r\n;;;\r\nb.png;;4;\r\n",
        b"sep=;\nx;file;y\n1.5;images\\a.png;-2\nnan;b.png;4e0",
        b"file,x,remark,y\na.png,1.5,take 2,-2\nb.png,n/a,,4\n",
        b',file,x,y\n0,"a.png",1.5,-2\n1,"b.png",,4\n',
        "file\tx\ty\na.png\t1.5\t-2\nb.png\t\t4\n".encode("utf-16"),
    ],
)
def test_labels_read_alike_however_they_were_saved(content, folder):
    (folder / "labels.csv").write_bytes(content)
    table = read_labels(folder / "labels.csv")
    assert table.names == ["x", "y"]
    assert table.files == [folder / "images/a.png", folder / "images/b.png"]
    np.testing.assert_array_equal(table.values, [[1.5, -2], [np.nan, 4]])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("name,x\na.png,1", "no `file` column"),
        ("file,x,x\na.png,1,2", "two columns named x"),
        ("file,x\na.png,1\na.png,2", "lines 2 and 3"),
        ("file,x\na.png,1\nc.png,2", "line 3 names 'c.png'"),
        ("file,x\na.png,red\nb.png,2", "'red' under x"),
        ("file,x\na.png,1,5", "line 2 has 3 values under 2 names"),
        ('file,x\na.png,"1,234"', "thousands"),
        ("file,x,y\na.png,1,\nb.png,2,", "no value under y"),
    ],
)
def test_a_mistake_in_the_labels_is_named(content, cause, folder):
    (folder / "labels.csv").write_text(content)
    with pytest.raises(UserError, match=cause):
        read_image_folder(folder)


def test_random_labels_come_back_in_any_spreadsheet_dialect(folder, rng):
    path = folder / "labels.csv"
    for _ in range(100):
        values = rng.normal(size=(2, 3)) * 10.0 ** rng.integers(-8, 8, (2, 3))
        decimal_mark = rng.choice([".", ","])
        rows = [["file", "x", "y", "z"]]
        for name, numbers in zip(("a.png", "b.png"), values.tolist(), strict=True):
            rows.append([name, *(repr(number).replace(".", decimal_mark) for number in numbers)])
        with path.open("w", newline="", encoding=rng.choice(["utf-8", "utf-8-sig", "utf-16"])) as file:
            writer = csv.writer(
                file,
                delimiter=rng.choice([",", ";", "\t"]),
                lineterminator=rng.choice(["\n", "\r\n", "\r"]),
                quoting=int(rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])),
            )
            writer.writerows(np.array(rows)[:, rng.permutation(4)])
        table = read_labels(path)
        np.testing.assert_array_equal(table.values[:, np.argsort(table.names)], values)


def test_labels_that_are_too_large_are_refused_unread(folder):
    (folder / "labels.csv").touch()
    os.truncate(folder / "labels.csv", 500_000_001)
    with pytest.raises(UserError, match="over 500 MB"):
        read_labels(folder / "labels.csv")


def test_labels_under_a_test_folder_are_never_trained_on(tmp_path):
    for name in ("a.png", "b.png", "test/c.png", "test/d.png", "more/Test/e.png"):
        write_image(tmp_path / name, np.zeros((32, 32, 3), np.uint8))
    (tmp_path / "labels.csv").write_text("file,x\na.png,1\nb.png,2\ntest/c.png,3\nmore/Test/e.png,5")
    (tmp_path / "test/labels.csv").write_text("file,x\nc.png,3\nd.png,4")
    assert read_image_folder(tmp_path).labels.tolist() == [[1], [2]]
    with pytest.raises(UserError, match="under a test folder"):
        read_image_folder(tmp_path / "test")


def test_a_mask_of_class_ids_gives_its_centroid_at_the_reduced_size(folder):
    mask = np.zeros((96, 128), np.uint8)
    mask[20:40, 60:80] = 1
    write_image(folder / "masks/a.png", mask)
    with pytest.raises(UserError, match=r"b\.png has no mask"):
        read_image_folder(folder)
    write_image(folder / "masks/b.png", 0 * mask)
    frames = FolderFrames(folder, "rgb", image_width=64)
    assert frames[0].rgb.shape == (48, 64, 3)
    np.testing.assert_allclose(frames[0].keypoints, [[34.5, 14.5]])
    assert np.isnan(frames[1].keypoints).all()


def test_masks_beside_the_photos_are_not_photos(folder):
    write_image(folder / "masks/a.png", np.zeros((96, 128), np.uint8))
    assert [path.parent.name for path in list_adaptation_photos(folder)] == ["images", "images"]
