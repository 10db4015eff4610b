"""What counts as a photo, and the layouts and tags that cameras' tools write."""

import json

import numpy as np
import pytest
from PIL import Image

from perception.data.photos import list_adaptation_photos
from perception.errors import UserError
from perception.evaluate.sources import read_source
from perception.formats.depth import DepthReader, find_depth
from perception.formats.images import read_image, write_image
from perception.formats.photo_cameras import PhotoCameras, photos_camera
from perception.formats.photos import list_photos
from perception.formats.recordings import photo_folder, write_video
from perception.geometry.camera import Camera

GREY = np.full((48, 64, 3), 100, np.uint8)
CAMERA = Camera(64, 48, 60.0, 60.0, 34.0, 22.0)


def write_images(folder, *names):
    for name in names:
        write_image(folder / name, GREY)


@pytest.mark.parametrize(
    ("photo", "depth", "others"),
    [
        ("rgb/1.png", "depth/1.png", ["masks/1.png", "track_vis/1.png"]),
        ("color/1.jpg", "aligned_depth_to_color/1.png", ["infra1/1.png"]),
        ("a_Color.png", "a_Depth.png", ["a_Infrared.png"]),
        ("000001-color.png", "000001-depth.png", ["000001-label.png"]),
        ("rgb/000001.jpg", "depth/000001.png", ["gray/000001.tif", "mask_visib/000001_000000.png"]),
        ("depth_trial_2/mask_on.jpg", "depth_trial_2/Depth/mask_on.png", []),
    ],
)
def test_each_layout_has_one_photo_with_its_depth(photo, depth, others, tmp_path):
    write_images(tmp_path, photo, depth, *others)
    assert list_photos(tmp_path) == list_adaptation_photos(tmp_path) == [tmp_path / photo]
    assert find_depth(tmp_path / photo) == tmp_path / depth


def test_bops_test_splits_are_not_adapted_to(tmp_path):
    write_images(tmp_path, "test_primesense/000001/rgb/1.png", "Test/2.png", "test_shots/3.png")
    assert list_adaptation_photos(tmp_path) == [tmp_path / "test_shots/3.png"]


def test_a_split_has_each_images_intrinsics_and_ids(tmp_path):
    (tmp_path / "camera.json").write_text(json.dumps(vars(CAMERA)))
    for scene, kind, focal in ((3, "rgb", 70), (7, "gray", 80)):
        folder = tmp_path / f"test/{scene:06d}"
        write_images(folder, f"{kind}/000001.png", "mask/000001_000000.png")
        (folder / "scene_camera.json").write_text(json.dumps({"1": {"cam_K": [focal, 0, 32, 0, focal, 24, 0, 0, 1]}}))
    frames = list(read_source(tmp_path / "test", None, DepthReader()))
    assert [(frame.scene_id, frame.image_id, frame.camera.fx) for frame in frames] == [(3, 1, 70), (7, 1, 80)]
    assert len({frame.name for frame in frames}) == 2
    write_images(tmp_path, "stray.png")
    with pytest.raises(UserError, match="among other images"):
        read_source(tmp_path, None, DepthReader())


def test_foundationposes_layout_brings_its_camera(tmp_path):
    write_images(tmp_path, "rgb/1.png", "masks/1.png")
    np.savetxt(tmp_path / "cam_K.txt", CAMERA.matrix)
    assert [frame.camera for frame in read_source(tmp_path, None, DepthReader())] == [CAMERA]


def test_a_folder_of_videos_is_one_recording(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    write_video(tmp_path / "videos/a.mp4", [GREY] * 3, 10)
    write_video(tmp_path / "videos/day 2/b.mp4", [2 * GREY] * 2, 10)
    photos = list_photos(photo_folder(tmp_path / "videos"))
    assert [round(read_image(path).mean() / 100) for path in photos] == [1, 1, 1, 2, 2]


@pytest.mark.parametrize("suffix", [".png", ".tif", ".ppm"])
@pytest.mark.parametrize("bits", [10, 12, 16])
def test_deep_colour_is_scaled_by_the_bits_that_it_uses(suffix, bits, tmp_path):
    write_image(tmp_path / f"a{suffix}", np.full((4, 4, 3), np.array([255, 128, 32]) << (bits - 8), np.uint16))
    assert read_image(tmp_path / f"a{suffix}")[0, 0].tolist() == [255, 128, 32]


def write_with_exif(path, orientation=1, focal=4.0):
    exif = Image.Exif()
    exif[0x0112] = orientation
    exif.get_ifd(0x8769)[0x920A] = focal
    Image.fromarray(GREY).save(path, exif=exif)
    return path


def test_two_zooms_get_a_warning(tmp_path, capsys):
    (tmp_path / "camera.json").write_text(json.dumps(vars(CAMERA)))
    photos = [write_with_exif(tmp_path / f"{index}.jpg", focal=focal) for index, focal in enumerate((4.0, 4.0, 6.0))]
    photos_camera(tmp_path / "camera.json", photos[:2])
    assert not capsys.readouterr().err
    photos_camera(tmp_path / "camera.json", photos)
    assert "2.jpg has 1.50 times the focal length" in capsys.readouterr().err


def test_a_photo_that_was_taken_upside_down_has_its_centre_on_the_other_side(tmp_path):
    upright = write_with_exif(tmp_path / "a.jpg")
    turned = write_with_exif(tmp_path / "b.jpg", orientation=3)
    camera = PhotoCameras(CAMERA, [upright, turned]).camera_for(GREY, turned)
    assert (camera.cx, camera.cy) == (29, 25)
    assert PhotoCameras(CAMERA, [turned]).camera_for(GREY, turned) == CAMERA


@pytest.mark.parametrize("depth_units", [b"", b"\0" * 4])
def test_the_realsense_viewers_bag_gives_its_colour_camera(depth_units, tmp_path):
    from rosbags.rosbag1 import Writer
    from rosbags.typesys import Stores, get_typestore

    store = get_typestore(Stores.ROS1_NOETIC)
    types = store.types
    header = types["std_msgs/msg/Header"](0, types["builtin_interfaces/msg/Time"](1, 0), "")
    image = types["sensor_msgs/msg/Image"](header, 48, 64, "rgb8", 0, 192, GREY.ravel())
    region = types["sensor_msgs/msg/RegionOfInterest"](0, 0, 0, 0, False)
    matrices = (np.zeros(5), CAMERA.matrix.ravel(), np.zeros(9), np.zeros(12))
    info = types["sensor_msgs/msg/CameraInfo"](header, 48, 64, "Inverse Brown Conrady", *matrices, 0, 0, region)
    with Writer(tmp_path / "viewer.bag") as bag:
        for stream in ("sensor_0/Depth_0", "sensor_0/Infrared_1", "sensor_1/Color_0"):
            for topic, message, ending in (("image/data", image, depth_units), ("info/camera_info", info, b"")):
                connection = bag.add_connection(f"/device_0/{stream}/{topic}", message.__msgtype__, typestore=store)
                bag.write(connection, 1, bytes(store.serialize_ros1(message, message.__msgtype__)) + ending)
    (frame,) = read_source(tmp_path / "viewer.bag", None, DepthReader())
    assert frame.camera == CAMERA
    assert np.array_equal(frame.rgb, GREY)
