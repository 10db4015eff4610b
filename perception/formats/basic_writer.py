"""Reads what Replicator's BasicWriter wrote: images, segmentations, 3D boxes and cameras.

It has three layouts: one flat folder, `PRODUCT/ANNOTATOR/rgb_0000.png`, and `ANNOTATOR/PRODUCT_rgb_0000.png`.
Its matrices act on row vectors, in the stage's units. Everything returned here acts on columns, in metres.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from perception.errors import UserError, require
from perception.formats.files import expecting, numbers, read_json
from perception.formats.image_folders import refuse_test_folder
from perception.geometry.camera import Camera
from perception.geometry.poses import invert, nearest_rotation, rigid, transform

_ANNOTATORS = ("rgb", "camera_params", "bounding_box_3d", "instance_segmentation", "semantic_segmentation")
_FILE_NAME = re.compile(
    rf"(?P<product>.*?)(?P<kind>(?:{'|'.join(_ANNOTATORS)})(?:_labels|_prim_paths|_mapping|_semantics_mapping)?)"
    r"_(?P<number>\d+(?:_\d+)*)\.(?:png|jpe?g|json|npy)"
)
_NO_OBJECT = {"background", "unlabelled"}
_OPENCV_FROM_USD_CAMERA = np.diag([1.0, -1, -1, 1])
_CLASS_SAMPLE_FRAMES = 200


class Box(NamedTuple):
    """A labelled prim's bounding box, along the prim's own axes."""

    prim: str | None
    world_from_box: np.ndarray
    """(4, 4) rigid, with its origin at the box's centre."""
    size: np.ndarray
    """(3,) metres."""
    occlusion: float
    """The fraction that is hidden, or 0 if Replicator does not know."""


@dataclass(frozen=True)
class WrittenFrame:
    """The files of one frame of one camera. They are read on demand."""

    files: Mapping[str, Path]
    """By the start of their names, such as `rgb` or `bounding_box_3d_labels`."""

    @property
    def image(self) -> Path:
        return self.files["rgb"]

    @property
    def has_mask(self) -> bool:
        return "instance_segmentation" in self.files or "semantic_segmentation" in self.files

    def classes(self) -> set[str]:
        kinds = ("bounding_box_3d_labels", "instance_segmentation_semantics_mapping", "semantic_segmentation_labels")
        tables = [self._classes_by_id(kind) for kind in kinds if kind in self.files]
        return {name for table in tables for names in table.values() for name in names} - _NO_OBJECT

    def read_camera(self) -> tuple[Camera, np.ndarray]:
        """The intrinsics, and `camera_from_world` (4, 4)."""
        path = self._file("camera_params")
        with expecting(path, "BasicWriter's camera_params"):
            values = read_json(path)
            model = values.get("cameraModel", "pinhole")
            require(model == "pinhole", f"{path} is of a {model} camera. Only pinhole ones can be imported.")
            width, height = numbers(values["renderProductResolution"], 2).astype(int).tolist()
            projection = numbers(np.ravel(values["cameraProjection"]), 4, 4)
            view = numbers(np.ravel(values["cameraViewTransform"]), 4, 4).T
            world_from_camera = np.linalg.inv(_OPENCV_FROM_USD_CAMERA @ view)
        fx = float(projection[0, 0] * width / 2)
        fy = float(projection[1, 1] * height / 2)
        cx = float(width - 1 - projection[2, 0] * width) / 2
        cy = float(height - 1 + projection[2, 1] * height) / 2
        position = world_from_camera[:3, 3] * self._metres_per_unit()
        return Camera(width, height, fx, fy, cx, cy), invert(
            rigid(nearest_rotation(world_from_camera[:3, :3]), position)
        )

    def read_boxes(self, label: str) -> list[Box]:
        """Those of the prims with that class."""
        path = self._file("bounding_box_3d")
        classes_by_id = self._classes_by_id("bounding_box_3d_labels")
        metres_per_unit = self._metres_per_unit()
        has_prims = "bounding_box_3d_prim_paths" in self.files
        with expecting(path, "BasicWriter's bounding_box_3d"):
            records = _read_array(path)
            prims = read_json(self.files["bounding_box_3d_prim_paths"]) if has_prims else [None] * len(records)
            return [
                _to_box(record, prim, metres_per_unit)
                for record, prim in zip(records, prims, strict=True)
                if label in classes_by_id.get(str(record["semanticId"]), ())
            ]

    def read_mask(self, label: str, prim: str | None = None) -> np.ndarray:
        """(H, W) bool: where that class is visible, or that one prim, if instances were written."""
        if "instance_segmentation" not in self.files:
            path = self._file("semantic_segmentation")
            ids = [key for key, names in self._classes_by_id("semantic_segmentation_labels").items() if label in names]
        elif prim is not None and "instance_segmentation_mapping" in self.files:
            path = self.files["instance_segmentation"]
            ids = [key for key, value in self._table("instance_segmentation_mapping").items() if value == prim]
        else:
            path = self.files["instance_segmentation"]
            table = self._classes_by_id("instance_segmentation_semantics_mapping")
            ids = [key for key, names in table.items() if label in names]
        return _pixels_with_ids(path, ids)

    def _file(self, kind: str) -> Path:
        require(
            kind in self.files,
            f"{self.image} has no {kind} file with it. Write the frames with BasicWriter's rgb, camera_params, "
            "bounding_box_3d and instance_segmentation, and let it finish.",
        )
        return self.files[kind]

    def _table(self, kind: str) -> dict[str, Any]:
        table = read_json(self._file(kind))
        require(isinstance(table, dict), f"{self.files[kind]} is not a table of ids. Write the frames again.")
        return table

    def _classes_by_id(self, kind: str) -> dict[str, list[str]]:
        """Replicator joins a prim's several classes with commas, and some releases make them lower case."""
        with expecting(self._file(kind), "a table of semantic classes"):
            return {
                key: [name.strip() for name in entry["class"].lower().split(",")]
                for key, entry in self._table(kind).items()
                if "class" in entry
            }

    def _metres_per_unit(self) -> float:
        """Without camera_params it is 1, as in Isaac Sim's new stages."""
        if "camera_params" not in self.files:
            return 1.0
        with expecting(self.files["camera_params"], "BasicWriter's camera_params"):
            return float(numbers(self._table("camera_params")["metersPerSceneUnit"]))


def find_frames(folder: Path) -> list[WrittenFrame]:
    """Every frame below the folder, by camera and then by number. Those under a `test` folder are for scoring."""
    refuse_test_folder(folder, "--from-replicator")
    require(folder.is_dir(), f"{folder} is not a folder. Give BasicWriter's output_dir.")
    groups: dict[tuple[Path, str, tuple[int, ...]], dict[str, Path]] = defaultdict(dict)
    for path in folder.rglob("[!.]*"):
        match = _FILE_NAME.fullmatch(path.name)
        if match is None or match["product"].endswith("pointcloud_") or "test" in path.relative_to(folder).parts:
            continue
        parent = path.parents[1] if path.parent.name.startswith(_ANNOTATORS) and path.parent != folder else path.parent
        number = tuple(map(int, match["number"].split("_")))
        groups[parent, match["product"], number][match["kind"]] = path
    frames = [WrittenFrame(files) for _, files in sorted(groups.items()) if "rgb" in files]
    require(frames, f"{folder} holds no image such as rgb_0000.png. Give BasicWriter's output_dir.")
    return frames


def choose_class(frames: list[WrittenFrame], label: str | None) -> str:
    """The part's class in lower case: the one that was asked for, or else the only one."""
    sample = frames[:: max(1, len(frames) // _CLASS_SAMPLE_FRAMES)]
    classes = sorted(set().union(*(frame.classes() for frame in sample)))
    where = frames[0].image.parent
    require(classes, f"The frames in {where} have no semantic class. Label the part, and write a segmentation.")
    if label is None and len(classes) == 1:
        return classes[0]
    if label is None or label.strip().lower() not in classes:
        raise UserError(f"The frames in {where} have the classes {', '.join(classes)}. Give the part's with --label.")
    return label.strip().lower()


def _read_array(path: Path) -> np.ndarray:
    try:
        return np.load(path, allow_pickle=False)
    except (EOFError, OSError) as error:
        raise UserError(f"{path} is damaged. Remove that frame's files, or write them again.") from error


def _to_box(record: np.void, prim: str | None, metres_per_unit: float) -> Box:
    low = numbers([record[f"{axis}_min"] for axis in "xyz"], 3)
    high = numbers([record[f"{axis}_max"] for axis in "xyz"], 3)
    world_from_prim = numbers(record["transform"], 4, 4).T
    scales = np.linalg.norm(world_from_prim[:3, :3], axis=0)
    centre = transform(world_from_prim, (low + high) / 2) * metres_per_unit
    world_from_box = rigid(nearest_rotation(world_from_prim[:3, :3]), centre)
    occlusion = float(record["occlusionRatio"]) if "occlusionRatio" in (record.dtype.names or ()) else 0.0
    return Box(prim, world_from_box, (high - low) * scales * metres_per_unit, occlusion if occlusion > 0 else 0.0)


def _pixels_with_ids(path: Path, ids: list[str]) -> np.ndarray:
    """An id is a number, or in a colourized image its colour, such as "(140, 25, 255, 255)"."""
    content = np.fromfile(path, np.uint8)
    image = cv2.imdecode(content, cv2.IMREAD_UNCHANGED) if content.size else None
    if image is None:
        raise UserError(f"{path} is damaged. Remove that frame's files, or write them again.")
    values = [[int(number) for number in re.findall(r"\d+", key)] for key in ids]
    require(
        all((len(value) >= 3) == (image.ndim == 3) for value in values),
        f"{path} and its table disagree on whether ids are colours. Give the files as BasicWriter wrote them.",
    )
    if image.ndim == 2:
        return np.isin(image, values)
    mask = np.zeros(image.shape[:2], bool)
    for red, green, blue, *_ in values:
        mask |= (image[..., :3] == (blue, green, red)).all(axis=2)
    return mask
