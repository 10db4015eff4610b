import json
import shutil
import struct
import sys
import zlib

import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import Image
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore

from perception.data.photos import find_camera, load_photos
from perception.errors import UserError
from perception.formats.cameras import read_camera, write_camera
from perception.formats.images import read_image, write_image
from perception.formats.recordings import read_video, write_video
from perception.geometry.camera import Camera

RGB = np.dstack([*np.meshgrid(np.linspace(40, 250, 64), np.linspace(200, 0, 48)), np.full((48, 64), 30)]).astype(
    np.uint8
)
GREY = RGB[..., 0]
CAMERA = Camera(64, 48, 70.0, 71.0, 32.0, 23.0, (-0.1, 0.02, 0.0, 0.0, 0.0))


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def alike(image, expected=RGB):
    return image.shape == expected.shape and np.abs(image.astype(int) - expected).mean() < 4


def turned(path):
    tags = Image.Exif()
    tags[0x0112] = 6
    Image.fromarray(np.rot90(RGB)).save(path, exif=tags.tobytes())


COLOUR = {
    "turned.jpg": turned,
    "turned.webp": turned,
    "alpha.png": lambda path: Image.fromarray(RGB).convert("RGBA").save(path),
    "print.jpg": lambda path: Image.fromarray(RGB).convert("CMYK").save(path),
    "print.tif": lambda path: Image.fromarray(RGB).convert("CMYK").save(path),
    "deep.png": lambda path: cv2.imwrite(path, RGB[..., ::-1].astype(np.uint16) * 257),
    "deep.tiff": lambda path: cv2.imwrite(path, RGB[..., ::-1].astype(np.uint16) * 257),
    "PHONE.HEIC": lambda path: pillow_heif.from_pillow(Image.fromarray(RGB)).save(path, quality=95),
    "web.avif": lambda path: Image.fromarray(RGB).save(path),
    "really a png.JPG": lambda path: Image.fromarray(RGB).save(path, "PNG"),
}
GREYS = {
    "8.png": GREY,
    "16.png": GREY * np.uint16(257),
    "12.tif": GREY * np.uint16(16),
    "float.tif": GREY / np.float32(255),
}


@pytest.mark.parametrize("name", COLOUR)
def test_each_colour_form_is_the_same_photo(name, tmp_path):
    COLOUR[name](tmp_path / name)
    (tmp_path / "camera.json").write_text(json.dumps(CAMERA.matrix.tolist()))
    (photo,) = load_photos(tmp_path, find_camera(tmp_path, None), 9)
    assert alike(photo.rgb)
    assert (photo.camera.width, photo.camera.fy) == (64, 71)


@pytest.mark.parametrize("name", GREYS)
def test_each_grey_form_is_the_same_photo(name, tmp_path):
    cv2.imwrite(tmp_path / name, GREYS[name])
    assert alike(read_image(tmp_path / name), np.dstack([GREY] * 3))


def test_a_folder_as_people_have_it(tmp_path, capsys):
    for name in ("Día 1/a b.JPG", "Día 1/más/c.png", "__MACOSX/a.jpg", ".thumbnails/a.png", "cut.jpg"):
        write_image(tmp_path / name, RGB)
    write_image(tmp_path / "large.png", cv2.resize(RGB, (128, 96)))
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:-300])
    for name in (".DS_Store", "Thumbs.db", "notes.txt"):
        (tmp_path / name).write_text("not a photo")
    photos = load_photos(tmp_path, CAMERA, 9)
    assert [it.camera for it in photos] == [CAMERA, CAMERA, CAMERA.scaled(2)]
    told = capsys.readouterr().err
    assert all(it in told for it in ("Skipped 1 damaged", "large.png is 128x96"))
    with pytest.raises(UserError, match="camera is for 32x24"):
        load_photos(tmp_path, CAMERA.scaled(0.5), 9)
    write_image(tmp_path / "upright.png", np.rot90(RGB))
    with pytest.raises(UserError, match=r"upright\.png is 48x64.*on its side"):
        load_photos(tmp_path, CAMERA, 9)


def test_a_missing_extra_and_a_huge_image_are_not_passed_over_as_damage(tmp_path, monkeypatch):
    write_image(tmp_path / "a.png", RGB)
    COLOUR["PHONE.HEIC"](tmp_path / "b.heic")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(UserError, match="pip install pillow-heif"):
        load_photos(tmp_path, CAMERA, 9)
    content = (tmp_path / "a.png").read_bytes()
    for side in (12_000, 60_000):
        header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
        (tmp_path / "a.png").write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
        with pytest.raises(UserError, match="over 120 million pixels"):
            load_photos(tmp_path, CAMERA, 9)


def test_postscript_under_a_photos_name_is_not_run(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a.jpg", "EPS")
    with pytest.raises(UserError, match="not an image") as refusal:
        read_image(tmp_path / "a.jpg")
    assert "cannot identify" in str(refusal.value.__cause__)


def test_a_video_stands_for_a_folder_and_is_read_again_when_it_changes(tmp_path):
    write_camera(tmp_path / "camera.json", CAMERA)
    for frames in ([RGB] * 3, [RGB[::-1].copy()] * 1000):
        write_video(tmp_path / "Tisch ü.MP4", frames, 30)
        photos = load_photos(tmp_path / "Tisch ü.MP4", find_camera(tmp_path / "Tisch ü.MP4", None), 2000)
        assert len(photos) == min(len(frames), 334)
        assert alike(photos[-1].rgb, frames[0])
        assert photos[0].camera == CAMERA


def write_bag(path, topics):
    """`topics` has each one's encoding and pixels. A CameraInfo goes with them."""
    first = path.suffix == ".bag"
    store = get_typestore(Stores.ROS1_NOETIC if first else Stores.ROS2_HUMBLE)
    types, plugin = store.types, rosbag2.StoragePlugin.MCAP if "mcap" in path.name else rosbag2.StoragePlugin.SQLITE3
    stamp = types["builtin_interfaces/msg/Time"](0, 0)
    header, roi = (
        types["std_msgs/msg/Header"](*[0] * first, stamp, ""),
        types["sensor_msgs/msg/RegionOfInterest"](0, 0, 0, 0, False),
    )
    matrices = (
        np.array(CAMERA.distortion),
        CAMERA.matrix.ravel(),
        np.eye(3).ravel(),
        (CAMERA.matrix @ np.eye(3, 4)).ravel(),
    )
    messages = {
        "/eye/camera_info": types["sensor_msgs/msg/CameraInfo"](header, 48, 64, "plumb_bob", *matrices, 0, 0, roi)
    }
    for topic, (encoding, pixels) in topics.items():
        if encoding == "jpeg":
            messages[topic] = types["sensor_msgs/msg/CompressedImage"](
                header, "jpeg", cv2.imencode(".jpg", pixels)[1].ravel()
            )
        else:
            rows = np.pad(pixels.reshape(48, -1), ((0, 0), (0, 8)))
            messages[topic] = types["sensor_msgs/msg/Image"](header, 48, 64, encoding, 0, rows.shape[1], rows.ravel())
    with rosbag1.Writer(path) if first else rosbag2.Writer(path, version=9, storage_plugin=plugin) as writer:
        for topic, message in messages.items():
            connection = writer.add_connection(topic, message.__msgtype__, typestore=store)
            for moment in range(3):
                serialize = store.serialize_ros1 if first else store.serialize_cdr
                writer.write(connection, 10**8 * (moment + 1), serialize(message, message.__msgtype__))
    return path


@pytest.mark.parametrize("name", ["one.bag", "sqlite", "mcap", "alone.mcap"])
def test_a_bag_gives_its_photos_and_its_camera(name, tmp_path):
    topics = {"/eye/image_raw": ("bgr8", RGB[..., ::-1]), "/eye/depth/image": ("16UC1", RGB[..., :2])}
    bag = write_bag(tmp_path / name.replace(".mcap", "_mcap"), topics)
    bag = shutil.copy(next(bag.glob("*.mcap")), tmp_path / name) if name == "alone.mcap" else bag
    photos = load_photos(bag, find_camera(bag, None), 9)
    assert [(np.array_equal(it.rgb, RGB), it.camera) for it in photos] == [(True, CAMERA)] * 3


def test_one_of_a_bags_cameras_is_named_and_its_encoding_obeyed(tmp_path):
    mosaic = np.take_along_axis(RGB, np.tile([[0, 1], [1, 2]], (24, 32))[..., None], axis=2)
    topics = {"/a": ("rgb8", RGB), "/b/compressed": ("jpeg", RGB[..., ::-1]), "/c": ("bayer_rggb8", mosaic)}
    topics |= {"/d": ("yuv422_yuy2", cv2.cvtColor(RGB, cv2.COLOR_RGB2YUV_YUY2)), "/eye/image_rect": ("rgb8", RGB)}
    bag = write_bag(tmp_path / "many.bag", topics | {"/e": ("8UC3", RGB)})
    for topic in topics:
        assert alike(next(read_video(tmp_path / f"many.bag#{topic}")))
    assert not any(read_camera(f"{bag}#/eye/image_rect").distortion)
    for source, message in ((bag, r"Name one, as in '.*many\.bag#/a'"), (f"{bag}#/e", "does not say its colours")):
        with pytest.raises(UserError, match=message):
            next(read_video(tmp_path / source))
    bag.write_bytes(bag.read_bytes()[:9000])
    with pytest.raises(UserError, match="reindex"):
        next(read_video(bag))
