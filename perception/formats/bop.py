"""The formats of the BOP benchmark: label records, scene folders and the results CSV.

The files hold millimetres. Everything that is returned or passed in is in metres.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, NotRequired, TextIO, TypedDict

import numpy as np

from perception.errors import require
from perception.formats.cameras import check_plausible
from perception.formats.depth import DepthReader
from perception.formats.files import announce_replacing, expecting, numbers, read_json, write_json
from perception.formats.images import list_images, read_image, write_image
from perception.formats.workcell_labels import WorkcellLabels
from perception.geometry.camera import NO_DISTORTION, Camera
from perception.geometry.part import Part
from perception.geometry.poses import nearest_rotation, rigid
from perception.geometry.raster import draw_depth

MIN_VISIBLE_FRACTION = 0.1
"""BOP does not score a part of which less than this is visible."""

MM_PER_METRE = 1000

_MAX_DEPTH = 65  # Metres. 16 bits of millimetres hold little more.
_EMPTY_BOX = (-1, -1, -1, -1)


class CameraRecord(TypedDict):
    """One image's entry in scene_camera.json."""

    cam_K: list[float]
    """The 3 x 3 camera matrix, row by row."""
    distortion: NotRequired[Sequence[float]]
    """OpenCV's k1, k2, p1, p2 and k3. This key is an addition to BOP's format."""
    depth_scale: NotRequired[float]
    """The millimetres in one count of the depth image."""


class PoseRecord(TypedDict):
    """One instance's entry in scene_gt.json."""

    cam_R_m2c: list[float]
    """The 3 x 3 rotation of `camera_from_part`, row by row."""
    cam_t_m2c: list[float]
    """Its translation, in millimetres."""
    obj_id: int


class InfoRecord(TypedDict):
    """One instance's entry in scene_gt_info.json. A box is x, y, width and height in pixels, or four times -1."""

    bbox_obj: list[int]
    """Of the full mask, which may reach beyond the image."""
    bbox_visib: list[int]
    px_count_all: int
    px_count_valid: int
    """The pixels of the full mask that have a depth: those in the image."""
    px_count_visib: int
    visib_fract: float


@dataclass(frozen=True)
class Instance:
    """One part in one image."""

    object_id: int
    camera_from_part: np.ndarray
    """(4, 4) metres."""
    mask: np.ndarray
    """(H, W) bool: the full mask, as if nothing occluded the part."""
    visible: np.ndarray
    """(H, W) bool: the pixels in which the part is visible."""


@dataclass(frozen=True)
class Frame:
    """An image with all its labels."""

    rgb: np.ndarray
    """(H, W, 3) uint8."""
    depth: np.ndarray
    """(H, W) metres along z, and 0 where there is nothing."""
    camera: Camera
    instances: list[Instance]
    workcell: WorkcellLabels | None = None
    """Only the frames of a workcell dataset have these."""


@dataclass(frozen=True)
class Target:
    """The ground-truth pose of one part in one image."""

    object_id: int
    camera_from_part: np.ndarray
    """(4, 4) metres."""
    visible_fraction: float
    visible_mask: Path | None
    """The mask's file, if the scene has one."""


@dataclass(frozen=True)
class SceneImage:
    """An image in a scene folder, with its intrinsics. Its pixels are read on demand."""

    image_id: int
    path: Path
    matrix: np.ndarray
    """(3, 3) the camera matrix."""
    distortion: Sequence[float] = NO_DISTORTION
    depth_scale: object = 1.0
    """The millimetres in one depth count, as the file has it. It is checked only if depth is read."""

    def read(self) -> tuple[np.ndarray, Camera]:
        """Returns the (H, W, 3) uint8 RGB image and its camera."""
        rgb = read_image(self.path)
        height, width = rgb.shape[:2]
        camera = Camera.from_matrix(self.matrix, width, height, self.distortion)
        check_plausible(camera, self.path.parents[1] / "scene_camera.json", warns=False)
        return rgb, camera

    def read_depth(self, depths: DepthReader, rgb: np.ndarray) -> np.ndarray | None:
        """Returns the (H, W) depth in metres that goes with `rgb`, if there is any."""
        _, depth = depths.read(self.path, rgb, self._checked_depth_scale)
        return depth

    def _checked_depth_scale(self) -> float:
        with expecting(self.path.parents[1] / "scene_camera.json", "a depth_scale in millimetres"):
            return float(numbers(self.depth_scale))


class _ImageCamera(NamedTuple):
    """The fields of a `SceneImage` that come from scene_camera.json."""

    matrix: np.ndarray
    distortion: list[float]
    depth_scale: object


def in_view(instances: list[Instance]) -> list[Instance]:
    """Drops the instances that are wholly outside the image. The first, at which the camera aims, is always kept."""
    return instances[:1] + [instance for instance in instances[1:] if instance.mask.any()]


def camera_record(camera: Camera) -> CameraRecord:
    """BOP's own records have no distortion, so that key is written only for a camera that has some."""
    record: CameraRecord = {"cam_K": camera.matrix.ravel().tolist()}
    if any(camera.distortion):
        record["distortion"] = camera.distortion
    return record


def pose_record(instance: Instance) -> PoseRecord:
    pose = instance.camera_from_part
    return {
        "cam_R_m2c": pose[:3, :3].ravel().tolist(),
        "cam_t_m2c": (pose[:3, 3] * MM_PER_METRE).tolist(),
        "obj_id": instance.object_id,
    }


def pose_from_record(record: PoseRecord) -> np.ndarray:
    """Returns the (4, 4) `camera_from_part`, in metres."""
    rotation = numbers(record["cam_R_m2c"], 3, 3)
    translation = numbers(record["cam_t_m2c"], 3) / MM_PER_METRE
    return rigid(rotation, translation)


def info_records(frame: Frame, parts: Sequence[Part]) -> list[InfoRecord]:
    """Returns a record for each of the frame's instances, which are of these parts."""
    parts_by_id = {part.object_id: part for part in parts}
    return [_info_record(instance, parts_by_id[instance.object_id], frame.camera) for instance in frame.instances]


def _info_record(instance: Instance, part: Part, camera: Camera) -> InfoRecord:
    full_mask = instance.mask
    pixels_in_image = int(full_mask.sum())
    full_box = bounding_box(full_mask)
    if pixels_in_image > full_mask[1:-1, 1:-1].sum():  # It touches the image's border.
        full_mask = _mask_beyond_image(instance, part, camera)
        left, top, width, height = bounding_box(full_mask)
        full_box = [left - camera.width, top - camera.height, width, height]
    full_pixels = int(full_mask.sum())
    visible_pixels = int(instance.visible.sum())
    return {
        "bbox_obj": full_box,
        "bbox_visib": bounding_box(instance.visible),
        "px_count_all": full_pixels,
        "px_count_valid": pixels_in_image,
        "px_count_visib": visible_pixels,
        "visib_fract": visible_pixels / max(full_pixels, 1),
    }


def _mask_beyond_image(instance: Instance, part: Part, camera: Camera) -> np.ndarray:
    """Returns the full mask (3H, 3W) on a canvas that has the image in its middle, as bop_toolkit draws it.

    A lens model does not hold outside its image, so the margin is a pinhole's.
    """
    width = camera.width
    height = camera.height
    canvas = replace(camera, distortion=NO_DISTORTION).window(-width, -height, 3 * width, 3 * height)
    mask = draw_depth(part.coarse, instance.camera_from_part, canvas) > 0
    mask[height : 2 * height, width : 2 * width] = instance.mask
    return mask


def bounding_box(mask: np.ndarray) -> list[int]:
    """Returns x, y, width and height of a mask (H, W) in pixels, or four times -1 if it is empty."""
    columns = np.flatnonzero(mask.any(axis=0)).tolist()
    rows = np.flatnonzero(mask.any(axis=1)).tolist()
    if not rows:
        return list(_EMPTY_BOX)
    width = columns[-1] - columns[0] + 1
    height = rows[-1] - rows[0] + 1
    return [columns[0], rows[0], width, height]


def is_scene(folder: Path) -> bool:
    return (folder / "scene_camera.json").is_file()


def scene_id(folder: Path) -> int:
    """The number that a scene folder is named by, or 0 if its name is not a number."""
    name = folder.resolve().name
    return int(name) if name.isdecimal() else 0


def find_scenes(folder: Path) -> list[Path]:
    """Lists `folder` itself if it is a scene, and otherwise the scenes inside it."""
    require(folder.is_dir(), f"{folder} is not a folder. Give a BOP scene folder.")
    scenes = [folder] if is_scene(folder) else sorted(filter(is_scene, folder.iterdir()))
    require(scenes, f"{folder} has no scene_camera.json. Give a BOP scene folder, or the folder that holds them.")
    return scenes


def find_scene(folder: Path) -> Path:
    """Like `find_scenes`, for a folder that must hold exactly one."""
    scenes = find_scenes(folder)
    require(len(scenes) == 1, f"{folder} holds {len(scenes)} scenes. Give one, such as {scenes[0]}.")
    return scenes[0]


def refuse_test_scene(scene: Path, option: str) -> None:
    """Keeps test labels out of training. `option` is the flag or key with which the user gave the scene.

    BOP keeps its test scenes in `test/NNNNNN` or `test_SENSOR/NNNNNN`.
    """
    for path in (scene.absolute(), scene.resolve()):  # A link may lead into a test folder, or out of one.
        split = path.parent.name.lower().split("_")[0]
        nearest_folders = [name.lower() for name in path.parts[-3:]]
        require(
            split != "test" and "test" not in nearest_folders,
            f"{scene} is under a test folder, and those labels are for scoring. Give {option} another scene.",
        )


def read_scene_images(scene: Path) -> list[SceneImage]:
    """Lists the images in a scene's `rgb` folder, or else its `gray` one, in the order of their ids."""
    folder = scene / "gray" if (scene / "gray").is_dir() and not (scene / "rgb").is_dir() else scene / "rgb"
    paths = {int(path.stem): path for path in list_images(folder) if path.stem.isdecimal()}
    cameras_path = scene / "scene_camera.json"
    with expecting(cameras_path, "a cam_K of nine numbers for each image id"):
        cameras = {int(key): _image_camera(record) for key, record in read_json(cameras_path).items()}
        images = []
        for image_id, path in sorted(paths.items()):
            camera = cameras[image_id]
            images.append(SceneImage(image_id, path, camera.matrix, camera.distortion, camera.depth_scale))
    return images


def _image_camera(record: CameraRecord) -> _ImageCamera:
    distortion = numbers(record.get("distortion", NO_DISTORTION), -1).tolist()
    if len(distortion) not in (5, 8):
        raise ValueError(f"distortion has {len(distortion)} numbers, and not 5 or 8")
    return _ImageCamera(
        matrix=numbers(record["cam_K"], 3, 3),
        distortion=distortion,
        depth_scale=record.get("depth_scale", 1),
    )


def read_targets(scene: Path) -> dict[int, list[Target]]:
    """Reads a scene's labels, by image id. Without scene_gt_info.json, every part counts as fully visible."""
    poses_path = scene / "scene_gt.json"
    info_path = scene / "scene_gt_info.json"
    require(poses_path.is_file(), f"{scene} has no scene_gt.json. Give a labelled scene.")
    infos: dict[str, list[InfoRecord]] | None = read_json(info_path) if info_path.is_file() else None

    def read_target(key: str, index: int, record: PoseRecord) -> Target:
        visible_fraction = 1.0
        if infos is not None:
            with expecting(info_path, "a visib_fract for each pose in scene_gt.json"):
                visible_fraction = float(numbers(infos[key][index]["visib_fract"]))
        pose = pose_from_record(record)
        pose[:3, :3] = nearest_rotation(pose[:3, :3])  # Published labels can be 1% off orthonormal.
        mask_path = _visible_mask_path(scene, int(key), index)
        return Target(int(record["obj_id"]), pose, visible_fraction, mask_path if mask_path.is_file() else None)

    targets = {}
    with expecting(poses_path, "a list of cam_R_m2c, cam_t_m2c and obj_id for each image id"):
        for key, records in read_json(poses_path).items():
            image_id = int(key)
            targets[image_id] = [read_target(key, index, record) for index, record in enumerate(records)]
    return targets


def _visible_mask_path(scene: Path, image_id: int, instance_index: int) -> Path:
    return scene / "mask_visib" / f"{image_id:06d}_{instance_index:06d}.png"


def write_depth(path: Path, depth: np.ndarray) -> None:
    """Writes (H, W) metres as a 16-bit image of millimetres. What is too far for that becomes 0."""
    millimetres = np.where(depth < _MAX_DEPTH, depth, 0) * MM_PER_METRE
    write_image(path, np.rint(millimetres).astype(np.uint16))


def write_scene(scene: Path, frames: Iterable[Frame], parts: Sequence[Part], with_depth: bool = False) -> None:
    """Writes frames and their labels as a scene folder, with image ids from 0."""
    cameras = {}
    poses = {}
    infos = {}
    for image_id, frame in enumerate(frames):
        write_image(scene / "rgb" / f"{image_id:06d}.jpg", frame.rgb)
        if with_depth:
            write_depth(scene / "depth" / f"{image_id:06d}.png", frame.depth)
        for index, instance in enumerate(frame.instances):
            write_image(_visible_mask_path(scene, image_id, index), instance.visible * np.uint8(255))
        cameras[image_id] = camera_record(frame.camera)
        poses[image_id] = [pose_record(instance) for instance in frame.instances]
        infos[image_id] = info_records(frame, parts)
    write_json(scene / "scene_gt.json", poses)
    write_json(scene / "scene_gt_info.json", infos)
    write_json(scene / "scene_camera.json", cameras)


@contextmanager
def results_file(path: Path) -> Iterator[TextIO]:
    """Opens a results CSV and writes its header. Each line is flushed, so stopping a live camera loses nothing."""
    path.parent.mkdir(parents=True, exist_ok=True)
    announce_replacing(path)
    with path.open("w", buffering=1) as file:
        file.write("scene_id,im_id,obj_id,score,R,t,time\n")
        yield file


def result_line(scene: int, image: int, object_id: int, score: float, pose: np.ndarray, seconds: float) -> str:
    """Formats one estimate for a results CSV. `pose` is the (4, 4) `camera_from_part`, in metres."""
    rotation = " ".join(f"{value:.8f}" for value in pose[:3, :3].ravel())
    translation = " ".join(f"{value * MM_PER_METRE:.4f}" for value in pose[:3, 3])
    return f"{scene},{image},{object_id},{score:.4f},{rotation},{translation},{seconds:.4f}\n"
