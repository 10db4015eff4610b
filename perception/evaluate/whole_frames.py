"""Reads the frames that a visuomotor encoder works on. They need no intrinsics, but should match its training."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from perception.console import say
from perception.errors import require
from perception.formats.bop import is_scene, read_scene_images
from perception.formats.cameras import CameraFile, camera_among
from perception.formats.dataset import Dataset, is_dataset
from perception.formats.depth import DepthFiles, depth_files
from perception.formats.images import read_image, read_images
from perception.formats.photos import list_photos
from perception.formats.recordings import is_live, is_recording, photo_folder, read_video
from perception.geometry.camera import Camera
from perception.geometry.views import SIZE_MULTIPLE
from perception.runtime.visuomotor import EncodedImages, OnnxVisuomotorEncoder

_MAX_INTRINSICS_DIFFERENCE = 0.02  # Of the focal length, or of the image's side for the principal point.


@dataclass(frozen=True)
class WholeFrame:
    name: str
    """Unique within its source, and usable as a relative path."""
    rgb: np.ndarray
    """(H, W, 3) uint8."""
    depth: np.ndarray | None = None
    """(H, W) metres, if the encoder needs it."""

    def encode(self, encoder: OnnxVisuomotorEncoder) -> EncodedImages:
        """The result is a batch of one."""
        return encoder.encode(self.rgb[None], None if self.depth is None else self.depth[None])


class FrameReader:
    """Reads a source's frames for an encoder, and says once if they are not from the camera that it was trained for.

    Args:
        encoder: Decides whether depth is read.
        source: An image, a folder, a BOP scene, a dataset, a recording, or a live camera's number.
        camera_file: The source's intrinsics. By default a scene's own, or a camera file nearby, or none.
    """

    def __init__(self, encoder: OnnxVisuomotorEncoder, source: Path, camera_file: Path | None = None) -> None:
        self._encoder = encoder
        self._source = source
        self._is_live = is_live(source)
        self._camera_file = camera_file
        if camera_file is None and not (self._is_live or is_scene(source) or is_dataset(source)):
            folder = source if source.is_dir() else source.parent
            self._camera_file = camera_among(folder) or camera_among(folder.absolute().parent)
        self._parsed_camera = CameraFile(self._camera_file) if self._camera_file else None
        self._depths = self._depth_files()
        self._has_warned = False
        self._checked_sizes: set[tuple[int, int]] = set()

    def __iter__(self) -> Iterator[WholeFrame]:
        source = self._source
        if self._is_live or is_recording(source):
            yield from self._video_frames()
        elif is_dataset(source):
            dataset = Dataset(source)
            for index in range(len(dataset)):
                frame = dataset[index]
                if frame.workcell is None or frame.workcell.camera_index == self._encoder.metadata["camera_index"]:
                    # A workcell frame's own intrinsics are randomized, and would seem to be another camera's.
                    cameras = dataset.workcell.cameras if dataset.workcell else []
                    camera = cameras[frame.workcell.camera_index].camera if frame.workcell else frame.camera
                    yield self.checked(WholeFrame(f"{index:06d}", frame.rgb, frame.depth), camera)
        elif source.is_dir():
            for path, rgb in read_images(list_photos(source)):
                yield self.from_file(path, rgb)
        else:
            yield self.from_file(source, read_image(source))

    def from_file(self, path: Path, rgb: np.ndarray) -> WholeFrame:
        """Adds the depth, if it is needed, to an image that was read from `path`."""
        folders = [folder for folder in (self._source / "rgb", self._source) if folder in path.parents]
        is_inside = folders and ".." not in path.relative_to(folders[0]).parts
        name = path.relative_to(folders[0]).as_posix() if is_inside else path.name
        if self._depths is None:
            return self.checked(WholeFrame(name, rgb))
        return self.checked(WholeFrame(name, *self._depths.read(path, rgb)))

    def checked(self, frame: WholeFrame, camera: Camera | None = None) -> WholeFrame:
        """Returns `frame`, after saying how it differs from the training's. `camera` is its own, if it has one."""
        height, width = frame.rgb.shape[:2]
        if not self._has_warned and (width, height) not in self._checked_sizes:
            self._checked_sizes.add((width, height))
            difference = camera_difference(self._encoder, width, height, camera or self._camera(width, height))
            if difference:
                say(f"Warning: {self._source}: {difference}")
                self._has_warned = True
        return frame

    def _video_frames(self) -> Iterator[WholeFrame]:
        source = self._source
        require(not self._depths, f"{source} has no depth, and the encoder needs it. Give a folder of images.")
        size = self._parsed_camera.size if self._parsed_camera else None
        for index, rgb in enumerate(read_video(int(str(source)) if self._is_live else source, size)):
            yield self.checked(WholeFrame(f"{index:06d}", rgb))

    def _depth_files(self) -> DepthFiles | None:
        inputs = self._encoder.spec.inputs
        if inputs == "rgb":
            return None
        if self._camera_file:
            return depth_files(inputs, self._camera_file)
        scale = read_scene_images(self._source)[0].depth_scale if is_scene(self._source) else 1.0
        require(isinstance(scale, int | float) and scale > 0, f"{self._source}: depth_scale must be above 0.")
        return DepthFiles(float(str(scale)), alone=inputs == "depth")

    def _camera(self, width: int, height: int) -> Camera | None:
        if self._encoder.camera is None:
            return None
        if self._parsed_camera:
            return self._parsed_camera.camera((width, height))
        if is_scene(self._source):
            return Camera.from_matrix(read_scene_images(self._source)[0].matrix, width, height)
        return None


def sample_graph_inputs(
    encoder: OnnxVisuomotorEncoder, source: Path, camera_file: Path | None, max_count: int
) -> list[dict[str, np.ndarray]]:
    """The encoder's inputs for evenly spaced photos of a folder or recording, each as a batch of one."""
    require(source.is_dir() or is_recording(source), f"{source} is not a folder. Give the camera's photos with --real.")
    folder = photo_folder(source)
    reader = FrameReader(encoder, folder, camera_file)
    paths = list_photos(folder)
    inputs = []
    for path, rgb in read_images(paths[:: math.ceil(len(paths) / max_count)]):
        frame = reader.from_file(path, rgb)
        inputs.append(encoder.graph_inputs(frame.rgb[None], None if frame.depth is None else frame.depth[None]))
    return inputs


def camera_difference(encoder: OnnxVisuomotorEncoder, width: int, height: int, camera: Camera | None) -> str | None:
    """Says how images of that size, from `camera` if it is known, differ from the training's. None if they do not."""
    spec = encoder.spec
    height_at_trained_width = height * spec.width / width
    aspect_differs = abs(height_at_trained_width - spec.height) > SIZE_MULTIPLE / 2
    if encoder.camera is not None and camera is None:
        # The rounding shows in the trained camera as pixels that are not square, so the true aspect ratio is known.
        trained = encoder.camera.camera
        unrounded_height = spec.height * trained.fx / trained.fy
        aspect_differs = abs(height_at_trained_width / unrounded_height - 1) > _MAX_INTRINSICS_DIFFERENCE
    if aspect_differs:
        return (
            f"the images are {width}x{height}, and the encoder was trained on another aspect ratio, at "
            f"{spec.width}x{spec.height}. They are stretched to fit, so its estimates may be wrong."
        )
    if encoder.camera is None or camera is None:
        return None

    trained = encoder.camera.camera
    given = camera.resized(trained.width, trained.height)
    differences = (
        given.fx / trained.fx - 1,
        given.fy / trained.fy - 1,
        (given.cx - trained.cx) / trained.width,
        (given.cy - trained.cy) / trained.height,
    )
    if max(map(abs, differences)) <= _MAX_INTRINSICS_DIFFERENCE:
        return None
    return (
        f"the camera ({_describe(given)}) is not the one that the encoder was trained for ({_describe(trained)}). "
        "That one's calibration is inside the file, so positions will be wrong. Train again with this camera."
    )


def _describe(camera: Camera) -> str:
    horizontal = 2 * math.degrees(math.atan(camera.width / 2 / camera.fx))
    vertical = 2 * math.degrees(math.atan(camera.height / 2 / camera.fy))
    centre = f"{(camera.cx + 0.5) / camera.width:.0%}, {(camera.cy + 0.5) / camera.height:.0%}"
    return f"{horizontal:.0f} by {vertical:.0f} degrees, centred at {centre}"
