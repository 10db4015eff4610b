"""The labelled whole frames that train a visuomotor encoder: a workcell dataset, or a plain folder of images."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol, Self

import cv2
import numpy as np

from perception.errors import require
from perception.formats.dataset import Dataset, is_dataset
from perception.formats.depth import DepthFiles, depth_files
from perception.formats.files import fingerprint
from perception.formats.image_folders import LABELS, read_image_folder, read_mask
from perception.formats.images import IMAGE_SUFFIXES, read_image
from perception.formats.visuomotor_spec import Inputs, VisuomotorSpec, regressed_labels
from perception.geometry.views import SIZE_MULTIPLE

_MIN_SIDE = 32
_MAX_CACHED_BYTES = 1_000_000_000  # Of a plain folder's reduced images, in each process.
_VIEW_MARGIN = 2.0  # Pixels. A keypoint any further outside the image counts as absent.


@dataclass(frozen=True)
class LabelledFrame:
    """An image at the encoder's size, with K keypoints and L labels as the `VisuomotorSpec` names them."""

    rgb: np.ndarray
    """(H, W, 3) uint8."""
    depth: np.ndarray | None
    """(H, W) metres."""
    masks: np.ndarray
    """(K, H, W) float32 from 0 to 1: the visible pixels of the object that carries each keypoint."""
    keypoints: np.ndarray
    """(K, 2) x and y in pixels, or NaN for one that is absent."""
    is_known: np.ndarray
    """(K,) bool: whether that keypoint and its mask are labelled at all."""
    labels: np.ndarray
    """(L,) in their own units, or NaN where they are unknown."""
    is_rendered: bool = True

    def shifted(self, shift: np.ndarray) -> Self:
        """Moves the image by whole pixels (2,), x first."""
        masks = np.array([shift_image(mask, shift, cv2.BORDER_CONSTANT) for mask in self.masks], np.float32)
        return replace(
            self,
            rgb=shift_image(self.rgb, shift),
            depth=None if self.depth is None else shift_image(self.depth, shift),
            masks=masks.reshape(self.masks.shape),
            keypoints=keypoints_in_view(self.keypoints + shift, self.rgb.shape),
        )


class FrameSource(Protocol):
    spec: VisuomotorSpec
    appearances: int
    """The number of consecutive frames that show one scene."""
    shard_starts: np.ndarray
    identity: dict[str, object]
    """Plain values that change if the data becomes another. A training is resumed only on the same."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> LabelledFrame: ...


def shift_image(image: np.ndarray, shift: np.ndarray, border: int = cv2.BORDER_REPLICATE) -> np.ndarray:
    """Moves an image (H, W, ...) by whole pixels (2,), x first."""
    matrix = np.column_stack([np.eye(2), shift])
    return cv2.warpAffine(image, matrix, image.shape[1::-1], flags=cv2.INTER_NEAREST, borderMode=border)


def keypoints_in_view(keypoints: np.ndarray, image_shape: tuple[int, ...]) -> np.ndarray:
    """Returns the keypoints (K, 2), with NaN for those that are outside the image."""
    last_pixel = np.array(image_shape[1::-1]) - 1
    is_inside = ((keypoints >= -_VIEW_MARGIN) & (keypoints <= last_pixel + _VIEW_MARGIN)).all(axis=1)
    return np.where(is_inside[:, None], keypoints, np.nan)


def resize_depth(depth: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resizes to a width and a height, without blending across edges or holes."""
    return cv2.resize(depth, size, interpolation=cv2.INTER_NEAREST_EXACT)


def holds_whole_frames(folder: Path) -> bool:
    """Whether the folder trains a visuomotor encoder. Crops and BOP scenes are for pose encoders."""
    if is_dataset(folder):
        return Dataset(folder).workcell is not None
    if not folder.is_dir() or any(folder.glob("shard-*.tar")):
        return False
    is_bop = any(folder.rglob("scene_gt.json")) and not (folder / LABELS).exists()
    return not is_bop and any(path.suffix.lower() in IMAGE_SUFFIXES for path in folder.rglob("*"))


def open_frames(folder: Path, inputs: Inputs, image_width: int) -> FrameSource:
    """`image_width` is the most that a plain folder's images keep. A workcell dataset has its own."""
    if is_dataset(folder):
        return WorkcellFrames(Dataset(folder), inputs)
    return FolderFrames(folder, inputs, image_width)


class WorkcellFrames:
    """The frames of `render --observation pixels`."""

    def __init__(self, dataset: Dataset, inputs: Inputs) -> None:
        assert dataset.workcell is not None
        require(len(dataset) >= 2, f"{dataset.folder} has a single frame. Render more, with a larger --n.")
        self._dataset = dataset
        self._workcell = dataset.workcell
        camera = self._workcell.cameras[0].camera
        self.spec = VisuomotorSpec(
            camera.width,
            camera.height,
            inputs,
            self._workcell.keypoint_names,
            regressed_labels(self._workcell),
            self._workcell,
        )
        self.appearances = dataset.appearances
        self.shard_starts = dataset.shard_starts
        self.identity: dict[str, object] = dict(dataset.manifest.inputs)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> LabelledFrame:
        frame = self._dataset[index]
        truth = frame.workcell
        assert truth is not None
        part_mask = frame.instances[0].visible if frame.instances else np.zeros_like(truth.arm_mask)
        names = self._workcell.keypoint_names
        masks = np.array([part_mask, truth.arm_mask][: len(names)], np.float32)
        keypoints = keypoints_in_view(truth.keypoints[:, :2], frame.rgb.shape)

        values = dict(zip(self._workcell.state_names, truth.state, strict=True))
        is_on_a_link = self._workcell.cameras[truth.camera_index].link is not None
        for name, keypoint, depth in zip(names, keypoints, truth.keypoints[:, 2], strict=True):
            values[f"{name}_depth"] = depth
            if is_on_a_link:  # Such a camera sees how far a point is, and not how high.
                values[f"{name}_z"] = np.nan
            if np.isnan(keypoint).any():
                values |= {label: np.nan for label in values if label.startswith(f"{name}_")}
        labels = np.array([values[name] for name in self.spec.label_names])
        depth_image = None if self.spec.inputs == "rgb" else frame.depth
        return LabelledFrame(frame.rgb, depth_image, masks, keypoints, np.ones(len(names), bool), labels)


class FolderFrames:
    """The images of a plain folder. A mask's centroid is the keypoint `object`."""

    appearances = 1

    def __init__(self, folder: Path, inputs: Inputs, image_width: int) -> None:
        self._folder = read_image_folder(folder)
        self._depths = depth_reader(folder / "camera.json", inputs)
        self._cache: dict[int, LabelledFrame] = {}
        source_height, source_width = read_image(self._folder.files[0]).shape[:2]
        width = _rounded_side(min(image_width, source_width))
        height = _rounded_side(width * source_height / source_width)
        keypoint_names = [] if self._folder.masks is None else ["object"]
        self.spec = VisuomotorSpec(width, height, inputs, keypoint_names, self._folder.label_names)
        self.shard_starts = np.array([0, len(self)])
        self.identity: dict[str, object] = {
            "images": len(self),
            "labels": fingerprint(self._folder.labels),
            "spec": dict(self.spec.to_stored()),
        }

    def __len__(self) -> int:
        return len(self._folder.files)

    def __getitem__(self, index: int) -> LabelledFrame:
        if index in self._cache:
            return self._cache[index]
        frame = self._read(index)
        frame_bytes = frame.rgb.nbytes + frame.masks.nbytes + (0 if frame.depth is None else frame.depth.nbytes)
        if len(self._cache) * frame_bytes < _MAX_CACHED_BYTES:
            self._cache[index] = frame
        return frame

    def _read(self, index: int) -> LabelledFrame:
        path = self._folder.files[index]
        size = (self.spec.width, self.spec.height)
        rgb = read_image(path)
        depth = None
        if self._depths:
            rgb, depth = self._depths.read(path, rgb)
            depth = resize_depth(depth, size)

        masks = np.zeros((0, self.spec.height, self.spec.width), np.float32)
        if self._folder.masks is not None:
            mask_path = self._folder.masks[index]
            mask = read_mask(mask_path)
            require(mask.shape == rgb.shape[:2], f"{mask_path} is not the size of {path}. Save both at one size.")
            masks = cv2.resize(mask.astype(np.float32), size, interpolation=cv2.INTER_AREA)[None]
        keypoints = np.array([_centroid(mask) for mask in masks]).reshape(-1, 2)
        rgb = cv2.resize(rgb, size, interpolation=cv2.INTER_AREA)
        return LabelledFrame(rgb, depth, masks, keypoints, np.ones(len(masks), bool), self._folder.labels[index])


def depth_reader(camera_file: Path, inputs: Inputs) -> DepthFiles | None:
    """Without a camera file to give a `depth_scale`, depth images count millimetres."""
    if inputs == "rgb" or camera_file.is_file():
        return depth_files(inputs, camera_file)
    return DepthFiles(scale=1.0, alone=inputs == "depth")


def _rounded_side(pixels: float) -> int:
    return max(_MIN_SIDE, round(pixels / SIZE_MULTIPLE) * SIZE_MULTIPLE)


def _centroid(mask: np.ndarray) -> tuple[float, float]:
    moments = cv2.moments(mask)
    if moments["m00"] == 0:
        return (np.nan, np.nan)
    return (moments["m10"] / moments["m00"], moments["m01"] / moments["m00"])
