"""BOP's label records, scene folders and results CSV. Files hold millimetres; what is returned, metres."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from perception.errors import require
from perception.formats.depth import DepthFiles
from perception.formats.files import announce_replacing, expecting, numbers, read_json, write_json
from perception.formats.images import list_images, read_image, write_image
from perception.geometry.camera import NO_DISTORTION, Camera
from perception.geometry.poses import nearest_rotation, rigid

MIN_VISIBLE_FRACTION = 0.1
"""BOP leaves out a part of which less is in sight."""


@dataclass(frozen=True)
class Instance:
    """One part in one image."""

    object_id: int
    camera_from_part: np.ndarray
    mask: np.ndarray
    """(H, W) bool: where the part would be with nothing in front of it."""
    visible: np.ndarray
    """(H, W) bool."""


@dataclass(frozen=True)
class Frame:
    """An image with all its labels."""

    rgb: np.ndarray
    depth: np.ndarray
    """(H, W) metres along z; 0 where there is nothing."""
    camera: Camera
    instances: list[Instance]


@dataclass(frozen=True)
class Target:
    """A labelled pose in a scene folder."""

    object_id: int
    camera_from_part: np.ndarray
    visible_fraction: float
    visible_mask: Path | None


@dataclass(frozen=True)
class SceneImage:
    image_id: int
    path: Path
    matrix: np.ndarray
    """(3, 3) intrinsics."""
    distortion: Sequence[float] = NO_DISTORTION
    depth_scale: Any = 1.0
    """As stored: it is checked only if depth is read."""

    def read_depth(self, inputs: str, rgb: np.ndarray) -> np.ndarray | None:
        """None for an encoder whose `inputs` are rgb."""
        if inputs == "rgb":
            return None
        with expecting(self.path.parents[1] / "scene_camera.json", "a depth_scale in millimetres"):
            scale = float(numbers(self.depth_scale))
        return DepthFiles(scale, alone=False).read(self.path, rgb)[1]

    def read(self) -> tuple[np.ndarray, Camera]:
        rgb = read_image(self.path)
        return rgb, Camera.from_matrix(self.matrix, rgb.shape[1], rgb.shape[0], self.distortion)


def in_view(instances: list[Instance]) -> list[Instance]:
    """Without those that are wholly outside the image. The first, which the camera frames, always stays first."""
    return instances[:1] + [instance for instance in instances[1:] if instance.mask.any()]


def camera_record(camera: Camera) -> dict[str, Any]:
    """BOP's own records have no distortion."""
    return {"cam_K": camera.matrix.ravel().tolist()} | (
        {"distortion": camera.distortion} if any(camera.distortion) else {}
    )


def pose_record(instance: Instance) -> dict[str, Any]:
    pose = instance.camera_from_part
    return {
        "cam_R_m2c": pose[:3, :3].ravel().tolist(),
        "cam_t_m2c": (pose[:3, 3] * 1000).tolist(),
        "obj_id": instance.object_id,
    }


def pose_from_record(record: dict[str, Any]) -> np.ndarray:
    rotation = numbers(record["cam_R_m2c"], 3, 3)
    return rigid(rotation, numbers(record["cam_t_m2c"], 3) / 1000)


def _box(mask: np.ndarray) -> list[int]:
    columns, rows = np.flatnonzero(mask.any(axis=0)).tolist(), np.flatnonzero(mask.any(axis=1)).tolist()
    return [columns[0], rows[0], columns[-1] - columns[0] + 1, rows[-1] - rows[0] + 1] if rows else [-1] * 4


def info_record(instance: Instance) -> dict[str, Any]:
    whole, visible = int(instance.mask.sum()), int(instance.visible.sum())
    return {
        "bbox_obj": _box(instance.mask),
        "bbox_visib": _box(instance.visible),
        "px_count_all": whole,
        "px_count_valid": whole,
        "px_count_visib": visible,
        "visib_fract": visible / max(whole, 1),
    }


def is_scene(folder: Path) -> bool:
    return (folder / "scene_camera.json").is_file()


def scene_id(folder: Path) -> int:
    name = folder.resolve().name
    return int(name) if name.isdecimal() else 0


def find_scenes(folder: Path) -> list[Path]:
    """`folder` itself, or the scenes inside it."""
    require(folder.is_dir(), f"{folder} is not a folder. Give a BOP scene folder.")
    scenes = [folder] if is_scene(folder) else sorted(filter(is_scene, folder.iterdir()))
    require(scenes, f"{folder} has no scene_camera.json. Give a BOP scene folder, or the folder that holds them.")
    return scenes


def find_scene(folder: Path) -> Path:
    scenes = find_scenes(folder)
    require(len(scenes) == 1, f"{folder} holds {len(scenes)} scenes. Give one, such as {scenes[0]}.")
    return scenes[0]


def refuse_test_scene(scene: Path, option: str) -> None:
    """For whatever would train on its labels. BOP keeps scenes in `test/NNNNNN`, or in `test_SENSOR/NNNNNN`."""
    splits = [path.parent.name.lower().split("_")[0] for path in (scene.absolute(), scene.resolve())]
    folders = [name.lower() for path in (scene.absolute(), scene.resolve()) for name in path.parts[-3:]]
    require(
        "test" not in splits + folders,
        f"{scene} is under a test folder, and those labels are for scoring. Give {option} another scene.",
    )


def read_scene_images(scene: Path) -> list[SceneImage]:
    paths = {int(path.stem): path for path in list_images(scene / "rgb") if path.stem.isdecimal()}
    source = scene / "scene_camera.json"
    with expecting(source, "a cam_K of nine numbers for each image id"):
        lenses = {
            int(key): (
                numbers(value["cam_K"], 3, 3),
                numbers(value.get("distortion", NO_DISTORTION), 5).tolist(),
                value.get("depth_scale", 1),
            )
            for key, value in read_json(source).items()
        }
        return [SceneImage(number, path, *lenses[number]) for number, path in sorted(paths.items())]


def read_targets(scene: Path) -> dict[int, list[Target]]:
    """The labels of each image id. Without scene_gt_info.json every part counts as fully visible."""
    poses_path, info_path = scene / "scene_gt.json", scene / "scene_gt_info.json"
    require(poses_path.is_file(), f"{scene} has no scene_gt.json. Give a labelled scene.")
    info = read_json(info_path) if info_path.is_file() else None
    targets: dict[int, list[Target]] = {}
    with expecting(poses_path, "a list of cam_R_m2c, cam_t_m2c and obj_id for each image id"):
        for key, records in read_json(poses_path).items():
            targets[int(key)] = []
            for index, record in enumerate(records):
                with expecting(info_path, "a visib_fract for each pose in scene_gt.json"):
                    share = 1.0 if info is None else float(numbers(info[key][index]["visib_fract"]))
                pose = pose_from_record(record)
                pose[:3, :3] = nearest_rotation(pose[:3, :3])  # Published labels can be 1% off orthonormal.
                mask = scene / "mask_visib" / f"{int(key):06d}_{index:06d}.png"
                targets[int(key)].append(Target(int(record["obj_id"]), pose, share, mask if mask.is_file() else None))
    return targets


def write_depth(path: Path, depth: np.ndarray) -> None:
    """In millimetres."""
    write_image(path, np.rint(np.where(depth < 65, depth, 0) * 1000).astype(np.uint16))


def write_scene(scene: Path, frames: Iterable[Frame], with_depth: bool = False) -> None:
    cameras, poses, infos = {}, {}, {}
    for number, frame in enumerate(frames):
        write_image(scene / "rgb" / f"{number:06d}.jpg", frame.rgb)
        if with_depth:
            write_depth(scene / "depth" / f"{number:06d}.png", frame.depth)
        for index, instance in enumerate(frame.instances):
            write_image(scene / "mask_visib" / f"{number:06d}_{index:06d}.png", instance.visible * np.uint8(255))
        cameras[number] = camera_record(frame.camera)
        poses[number] = [pose_record(instance) for instance in frame.instances]
        infos[number] = [info_record(instance) for instance in frame.instances]
    write_json(scene / "scene_gt.json", poses)
    write_json(scene / "scene_gt_info.json", infos)
    write_json(scene / "scene_camera.json", cameras)


@contextmanager
def results_file(path: Path) -> Iterator[TextIO]:
    """Written line by line, so that stopping a live camera loses nothing."""
    path.parent.mkdir(parents=True, exist_ok=True)
    announce_replacing(path)
    with path.open("w", buffering=1) as file:
        file.write("scene_id,im_id,obj_id,score,R,t,time\n")
        yield file


def result_line(scene: int, image: int, object_id: int, score: float, pose: np.ndarray, seconds: float) -> str:
    rotation = " ".join(f"{value:.8f}" for value in pose[:3, :3].ravel())
    translation = " ".join(f"{value * 1000:.4f}" for value in pose[:3, 3])
    return f"{scene},{image},{object_id},{score:.4f},{rotation},{translation},{seconds:.4f}\n"
