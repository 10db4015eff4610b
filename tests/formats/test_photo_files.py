"""One photo, in the image formats, folders, videos and ROS bags that people have."""

import json
import shutil
import struct
import sys
import zlib

import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore

from perception.data.photos import find_camera, load_photos
from perception.errors import UserError
from perception.formats.cameras import read_camera, write_camera
from perception.formats.images import list_images, read_image, read_images, write_image
from perception.formats.recordings import read_timed_video, read_video, write_video
from perception.geometry.camera import Camera

WIDTH = 64
HEIGHT = 48
CAMERA = Camera(WIDTH, HEIGHT, 70.0, 71.0, 32.0, 23.0, (-0.1, 0.02, 0.0, 0.0, 0.0))
MAX_PHOTOS = 2000  # More than any test has.


def gradient_photo():
    """Red rises to the right and green falls downwards, so that any flip, rotation or swap of channels shows."""
    red, green = np.meshgrid(np.linspace(40, 250, WIDTH), np.linspace(200, 0, HEIGHT))
    blue = np.full((HEIGHT, WIDTH), 30)
    return np.dstack([red, green, blue]).astype(np.uint8)


RGB = gradient_photo()
BGR = RGB[..., ::-1]
GREY = RGB[..., 0]


@pytest.fixture(autouse=True)
def temporary_frame_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def assert_similar(image, expected):
    """Allows for lossy compression."""
    assert image.shape == expected.shape
    assert image.dtype == np.uint8
    assert np.abs(image.astype(int) - expected).mean() < 4


def load_with_camera_beside(source):
    return load_photos(source, find_camera(source, None), MAX_PHOTOS)


# Image files


def save_plainly(path):
    Image.fromarray(RGB).save(path)


def save_sideways_with_exif_tag(path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # A viewer must rotate it clockwise.
    Image.fromarray(np.rot90(RGB)).save(path, exif=exif.tobytes())


def save_with_alpha(path):
    Image.fromarray(RGB).convert("RGBA").save(path)


def save_as_cmyk(path):
    Image.fromarray(RGB).convert("CMYK").save(path)


def save_with_16_bits(path):
    cv2.imwrite(path, BGR.astype(np.uint16) * 257)


def save_as_heic(path):
    pillow_heif.from_pillow(Image.fromarray(RGB)).save(path, quality=95)


def save_as_png(path):
    Image.fromarray(RGB).save(path, "PNG")


COLOUR_FORMS = {
    "sideways.jpg": save_sideways_with_exif_tag,
    "sideways.webp": save_sideways_with_exif_tag,
    "alpha.png": save_with_alpha,
    "print.jpg": save_as_cmyk,
    "print.tif": save_as_cmyk,
    "deep.png": save_with_16_bits,
    "deep.tiff": save_with_16_bits,
    "PHONE.HEIC": save_as_heic,
    "web.avif": save_plainly,
    "really a png.JPG": save_as_png,
}
GREY_FORMS = {
    "8.png": GREY,
    "16.png": GREY * np.uint16(257),
    "12.tif": GREY * np.uint16(16),
    "float.tif": GREY / np.float32(255),
}


def test_a_written_image_is_rgb_for_other_programs_too(tmp_path):
    path = tmp_path / "photo.png"
    write_image(path, RGB)
    assert np.array_equal(Image.open(path), RGB)
    assert np.array_equal(read_image(path), RGB)


@pytest.mark.parametrize("name", COLOUR_FORMS)
def test_each_colour_form_gives_the_same_photo_and_size(name, tmp_path):
    COLOUR_FORMS[name](tmp_path / name)
    (tmp_path / "camera.json").write_text(json.dumps(CAMERA.matrix.tolist()))  # Its size must come from the photo.

    (photo,) = load_with_camera_beside(tmp_path)

    assert_similar(photo.rgb, RGB)
    assert (photo.camera.width, photo.camera.height) == (WIDTH, HEIGHT)
    assert photo.camera.fy == CAMERA.fy


@pytest.mark.parametrize("name", GREY_FORMS)
def test_each_grey_form_gives_the_same_photo(name, tmp_path):
    cv2.imwrite(tmp_path / name, GREY_FORMS[name])
    assert np.array_equal(read_image(tmp_path / name), np.dstack([GREY] * 3))


def test_half_of_the_16_bit_range_is_half_of_the_8_bit_range(tmp_path):
    Image.fromarray(np.full((2, 2), 0x8000, np.uint16)).save(tmp_path / "deep.png")
    assert read_image(tmp_path / "deep.png")[0, 0].tolist() == [128, 128, 128]


def test_postscript_under_a_photos_name_is_not_run(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a.jpg", "EPS")
    with pytest.raises(UserError, match="not an image") as refusal:
        read_image(tmp_path / "a.jpg")
    assert "cannot identify" in str(refusal.value.__cause__)


# Folders


def test_hidden_and_other_files_are_ignored_and_damaged_images_are_counted(tmp_path, capsys):
    for name in ("Día 1/a b.JPG", "Día 1/más/c.png", "__MACOSX/a.jpg", ".thumbnails/a.png", "._a.jpg", "cut.jpg"):
        write_image(tmp_path / name, RGB)
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:-300])
    (tmp_path / "stub.jpg").write_bytes(b"\xff\xd8")
    for name in (".DS_Store", "Thumbs.db", "notes.txt"):
        (tmp_path / name).write_text("not a photo")

    names = [path.name for path, _ in read_images(list_images(tmp_path))]
    assert names == ["a b.JPG", "c.png"]
    assert "Skipped 2 damaged" in capsys.readouterr().err

    photos = load_photos(tmp_path, CAMERA, MAX_PHOTOS)
    assert [photo.camera for photo in photos] == [CAMERA, CAMERA]
    assert "Skipped 2 damaged" in capsys.readouterr().err


def test_a_resized_copy_is_accepted_only_among_photos_of_the_cameras_size(tmp_path, capsys):
    write_image(tmp_path / "a.png", RGB)
    write_image(tmp_path / "large.png", cv2.resize(RGB, (2 * WIDTH, 2 * HEIGHT)))

    photos = load_photos(tmp_path, CAMERA, MAX_PHOTOS)

    assert [photo.camera for photo in photos] == [CAMERA, CAMERA.scaled(2)]
    assert "large.png is 128x96" in capsys.readouterr().err
    with pytest.raises(UserError, match="camera is for 32x24"):
        load_photos(tmp_path, CAMERA.scaled(0.5), MAX_PHOTOS)


def test_a_photo_on_its_side_is_named(tmp_path):
    write_image(tmp_path / "a.png", RGB)
    write_image(tmp_path / "portrait.png", np.rot90(RGB))
    with pytest.raises(UserError, match=r"portrait\.png is 48x64.*on its side"):
        load_photos(tmp_path, CAMERA, MAX_PHOTOS)


def test_a_missing_extra_is_not_skipped_as_damage(tmp_path, monkeypatch):
    write_image(tmp_path / "a.png", RGB)
    save_as_heic(tmp_path / "b.heic")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(UserError, match="pip install pillow-heif"):
        load_photos(tmp_path, CAMERA, MAX_PHOTOS)


def change_size_in_png_header(path, side):
    png = path.read_bytes()
    header_chunk = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    checksum = struct.pack(">I", zlib.crc32(header_chunk))
    path.write_bytes(png[:12] + header_chunk + checksum + png[33:])


@pytest.mark.parametrize("side", [12_000, 60_000])  # Pillow refuses the second by itself.
def test_a_huge_image_is_not_skipped_as_damage(side, tmp_path):
    write_image(tmp_path / "a.png", RGB)
    write_image(tmp_path / "huge.png", RGB)
    change_size_in_png_header(tmp_path / "huge.png", side)
    with pytest.raises(UserError, match="over 120 million pixels"):
        load_photos(tmp_path, CAMERA, MAX_PHOTOS)


# Videos


def test_a_video_serves_as_a_folder_and_is_read_again_when_it_changes(tmp_path):
    video = tmp_path / "Tisch ü.MP4"
    write_camera(tmp_path / "camera.json", CAMERA)

    write_video(video, [RGB] * 3, hz=30)
    photos = load_with_camera_beside(video)
    assert [photo.camera for photo in photos] == [CAMERA] * 3
    assert_similar(photos[-1].rgb, RGB)

    upside_down = RGB[::-1].copy()
    write_video(video, [upside_down] * 1000, hz=30)
    photos = load_with_camera_beside(video)
    assert [photo.camera for photo in photos] == [CAMERA] * 334  # Every third frame, to stay within 400.
    assert_similar(photos[-1].rgb, upside_down)


# ROS bags

MESSAGES_PER_TOPIC = 3


def camera_info_message(types, header):
    projection = CAMERA.matrix @ np.eye(3, 4)
    whole_image = types["sensor_msgs/msg/RegionOfInterest"](0, 0, 0, 0, False)
    return types["sensor_msgs/msg/CameraInfo"](  # By position, since ROS 1 and ROS 2 spell the fields differently.
        header,
        HEIGHT,
        WIDTH,
        "plumb_bob",
        np.array(CAMERA.distortion),
        CAMERA.matrix.ravel(),
        np.eye(3).ravel(),
        projection.ravel(),
        0,
        0,
        whole_image,
    )


def image_message(types, header, encoding, pixels):
    if encoding == "jpeg":
        _, jpeg = cv2.imencode(".jpg", pixels)
        return types["sensor_msgs/msg/CompressedImage"](header=header, format="jpeg", data=jpeg.ravel())
    padded_rows = np.pad(pixels.reshape(HEIGHT, -1), ((0, 0), (0, 8)))
    return types["sensor_msgs/msg/Image"](
        header=header,
        height=HEIGHT,
        width=WIDTH,
        encoding=encoding,
        is_bigendian=0,
        step=padded_rows.shape[1],
        data=padded_rows.ravel(),
    )


def write_messages(writer, typestore, serialize, header, images):
    messages = {"/camera/camera_info": camera_info_message(typestore.types, header)}
    for topic, (encoding, pixels) in images.items():
        messages[topic] = image_message(typestore.types, header, encoding, pixels)
    for topic, message in messages.items():
        connection = writer.add_connection(topic, message.__msgtype__, typestore=typestore)
        for number in range(1, MESSAGES_PER_TOPIC + 1):
            writer.write(connection, number * 10**8, serialize(message, message.__msgtype__))


def write_ros1_bag(folder, images):
    """`images` has each topic's encoding and pixels. The bag also gets a CameraInfo."""
    path = folder / "recording.bag"
    typestore = get_typestore(Stores.ROS1_NOETIC)
    stamp = typestore.types["builtin_interfaces/msg/Time"](0, 0)
    header = typestore.types["std_msgs/msg/Header"](seq=0, stamp=stamp, frame_id="")
    with rosbag1.Writer(path) as writer:
        write_messages(writer, typestore, typestore.serialize_ros1, header, images)
    return path


def write_ros2_bag(folder, images, storage=rosbag2.StoragePlugin.SQLITE3, stamp=(0, 0)):
    path = folder / "recording"
    typestore = get_typestore(Stores.ROS2_HUMBLE)
    stamp = typestore.types["builtin_interfaces/msg/Time"](*stamp)
    header = typestore.types["std_msgs/msg/Header"](stamp=stamp, frame_id="")
    with rosbag2.Writer(path, version=9, storage_plugin=storage) as writer:
        write_messages(writer, typestore, typestore.serialize_cdr, header, images)
    return path


def write_ros2_mcap_bag(folder, images):
    return write_ros2_bag(folder, images, rosbag2.StoragePlugin.MCAP)


def write_lone_mcap_file(folder, images):
    (mcap,) = write_ros2_mcap_bag(folder, images).glob("*.mcap")
    return shutil.copy(mcap, folder / "alone.mcap")


def first_frame(source):
    return next(read_video(source))


def with_topic(bag, topic):
    return bag.parent / f"{bag.name}#{topic}"


@pytest.mark.parametrize("write_bag", [write_ros1_bag, write_ros2_bag, write_ros2_mcap_bag, write_lone_mcap_file])
def test_a_bag_gives_its_colour_images_and_its_camera(write_bag, tmp_path):
    two_bytes_per_pixel = RGB[..., :2]
    images = {"/camera/image_raw": ("bgr8", BGR), "/camera/depth/image": ("16UC1", two_bytes_per_pixel)}

    photos = load_with_camera_beside(write_bag(tmp_path, images))

    assert len(photos) == MESSAGES_PER_TOPIC
    for photo in photos:
        assert np.array_equal(photo.rgb, RGB)
        assert photo.camera == CAMERA


@pytest.mark.parametrize(
    ("stamp", "expected"),
    [((1_700_000_000, 1), [1_700_000_000_000_000_001] * 3), ((0, 0), [10**8, 2 * 10**8, 3 * 10**8])],
)
def test_a_frames_time_is_its_stamp_or_else_when_it_was_recorded(stamp, expected, tmp_path):
    bag = write_ros2_bag(tmp_path, {"/camera/image_raw": ("rgb8", RGB)}, stamp=stamp)
    assert [image.time_ns for image in read_timed_video(bag)] == expected


def bayer_rggb_mosaic():
    channel_of_pixel = np.tile([[0, 1], [1, 2]], (HEIGHT // 2, WIDTH // 2))
    return np.take_along_axis(RGB, channel_of_pixel[..., None], axis=2)


@pytest.fixture(scope="module")
def multi_camera_bag(tmp_path_factory):
    images = {
        "/bayer": ("bayer_rggb8", bayer_rggb_mosaic()),
        "/camera/image_rect": ("rgb8", RGB),
        "/jpeg/compressed": ("jpeg", BGR),
        "/rgb": ("rgb8", RGB),
        "/untyped": ("8UC3", RGB),
        "/yuv": ("yuv422_yuy2", cv2.cvtColor(RGB, cv2.COLOR_RGB2YUV_YUY2)),
    }
    return write_ros1_bag(tmp_path_factory.mktemp("bag"), images)


@pytest.mark.parametrize("topic", ["/bayer", "/camera/image_rect", "/jpeg/compressed", "/rgb", "/yuv"])
def test_a_named_topic_is_decoded_by_its_encoding(topic, multi_camera_bag):
    assert_similar(first_frame(with_topic(multi_camera_bag, topic)), RGB)


def test_an_encoding_without_a_colour_order_is_refused(multi_camera_bag):
    with pytest.raises(UserError, match="does not say its colours"):
        first_frame(with_topic(multi_camera_bag, "/untyped"))


def test_one_of_several_topics_must_be_named(multi_camera_bag):
    with pytest.raises(UserError, match=r"Name one, as in '.*recording\.bag#/bayer'"):
        first_frame(multi_camera_bag)


def test_a_rectified_topic_has_no_distortion(multi_camera_bag):
    camera = read_camera(with_topic(multi_camera_bag, "/camera/image_rect"))
    assert np.array_equal(camera.matrix, CAMERA.matrix)
    assert not any(camera.distortion)


def test_a_bag_that_was_cut_short_asks_to_be_reindexed(multi_camera_bag, tmp_path):
    cut_short = tmp_path / "cut.bag"
    cut_short.write_bytes(multi_camera_bag.read_bytes()[:9000])
    with pytest.raises(UserError, match="reindex"):
        first_frame(cut_short)
