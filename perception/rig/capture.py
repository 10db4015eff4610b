"""`rig capture`: sharp and varied photos for domain adaptation, from a live camera, a video or a folder.

Frames are compared by their thumbnails. Two frames differ by the fraction of thumbnail pixels that have changed.
"""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypedDict

import cv2
import numpy as np

from perception.console import say
from perception.errors import require
from perception.formats.cameras import write_camera
from perception.formats.images import IMAGE_SUFFIXES, read_images, write_image
from perception.formats.photos import list_photos
from perception.formats.recordings import is_live, is_recording, read_frames
from perception.geometry.camera import Camera, pixel_centres
from perception.rig.regions import region_indices, region_names

_BURST_LENGTH = 5  # Consecutive frames of a video, of which only the sharpest is a candidate.
_MIN_RELATIVE_SHARPNESS = 0.6  # Of the candidates' median. A frame below it counts as blurred.
_SHARPNESS_WINDOW = 100  # The number of recent candidates over which that median is first taken.
_SHARPNESS_SIDE = 960  # Pixels. Larger frames are shrunk to this before their sharpness is measured.
_THUMBNAIL_WIDTH = 32
_THUMBNAIL_HEIGHT = 24
_CHANGE_THRESHOLD = 20  # Levels out of 255, by which a channel of a thumbnail's pixel must change.
_MIN_DIFFERENCE = 0.005  # The fraction of a thumbnail's pixels that must change for a frame to be new.
_MAX_LIVE_CANDIDATES = 1000  # Only the latest are remembered.
_CANDIDATES_PER_PHOTO = 20  # A long recording is thinned to about this many before the photos are chosen.
_MAX_COMPARED_CANDIDATES = 500  # For the figure `held_out_change`.
_MIN_CHANGED_PIXELS_PER_REGION = 3
_MIN_BRIGHTNESS_RATIO = 1.15  # Between the brightest photo and the darkest.


class CaptureResult(TypedDict):
    """What `rig capture --json` writes."""

    photos: int
    """How many the folder holds, with those that were there before."""
    added: int
    blurred: int
    held_out_change: float
    """The median fraction of the image in which a frame that was left out differs from the most similar photo."""
    missing: list[str]
    """The photos that the user should still add."""


class _Candidate(NamedTuple):
    """A frame that is sharp enough to be saved."""

    frame_index: int
    sharpness: float
    thumbnail: np.ndarray


class _PhotoFolder:
    """The output folder, with a thumbnail of each photo in it."""

    def __init__(self, folder: Path, camera: Camera | None) -> None:
        self._folder = folder
        self._camera = camera
        has_images = any(path.suffix.lower() in IMAGE_SUFFIXES for path in folder.rglob("[!.]*"))
        existing = list_photos(folder) if has_images else []
        self.thumbnails = [_thumbnail(rgb) for _, rgb in read_images(existing)]
        numbered_paths = (folder / f"{number:06d}.jpg" for number in itertools.count())
        self._free_paths = (path for path in numbered_paths if not path.exists())

    @property
    def count(self) -> int:
        return len(self.thumbnails)

    def add(self, rgb: np.ndarray) -> None:
        """Saves a photo. The intrinsics are stored with the first one whose aspect ratio they fit."""
        height, width = rgb.shape[:2]
        camera_file = self._folder / "camera.json"
        if self._camera and not camera_file.exists() and self._camera.has_aspect_ratio_of(width, height):
            write_camera(camera_file, self._camera.resized(width, height))
        write_image(next(self._free_paths), rgb)
        self.thumbnails.append(_thumbnail(rgb))


class _SharpFrames:
    """Yields the sharpest frame of each burst, unless it is blurred in comparison with recent ones."""

    def __init__(self, source: Path, camera: Camera | None) -> None:
        self.source = source
        self.num_blurred = 0
        self._requested_size = (camera.width, camera.height) if camera else None

    def __iter__(self) -> Iterator[tuple[_Candidate, np.ndarray]]:
        are_separate_photos = self.source.is_dir() and not is_recording(self.source)
        burst_length = 1 if are_separate_photos else _BURST_LENGTH
        named_frames = read_frames(self.source, "Looking for sharp frames", size=self._requested_size)
        frames = enumerate(rgb for _, rgb in named_frames)
        recent_scores: deque[float] = deque(maxlen=_SHARPNESS_WINDOW)
        while burst := list(itertools.islice(frames, burst_length)):
            scores = [sharpness(rgb) for _, rgb in burst]
            score = max(scores)
            frame_index, rgb = burst[scores.index(score)]
            recent_scores.append(score)
            if score < _MIN_RELATIVE_SHARPNESS * np.median(recent_scores):
                self.num_blurred += 1
            else:
                yield _Candidate(frame_index, score, _thumbnail(rgb)), rgb


def capture_photos(source: Path, out: Path, count: int, camera: Camera | None = None) -> CaptureResult:
    """Adds to the photos in `out` until there are `count`. The `camera`, if it is known, is stored with them."""
    is_inside_source = source.is_dir() and out.resolve().is_relative_to(source.resolve())
    require(not is_inside_source, f"Give --out outside {source}.")
    photos = _PhotoFolder(out, camera)
    count_before = photos.count
    require(count_before < count, f"{out} already has {count_before} photos. Give a larger --count, or another --out.")

    frames = _SharpFrames(source, camera)
    capture = _capture_live if is_live(source) else _capture_recorded
    candidates = capture(frames, photos, count)
    require(photos.count, f"{source} gave no sharp frame of a scene at rest. Keep it still for a moment.")
    return {
        "photos": photos.count,
        "added": photos.count - count_before,
        "blurred": frames.num_blurred,
        "held_out_change": _held_out_change(candidates, photos.thumbnails),
        "missing": _missing_photos(photos.thumbnails, count),
    }


def _capture_live(frames: _SharpFrames, photos: _PhotoFolder, count: int) -> list[_Candidate]:
    """Saves each new scene until there are `count` photos or Ctrl-C is pressed. Returns the latest candidates."""
    candidates: list[_Candidate] = []
    with suppress(KeyboardInterrupt):
        for candidate, rgb in frames:
            # A scene is saved once it has come to rest, and so without the hand that changed it.
            previous = [earlier.thumbnail for earlier in candidates[-1:]]
            is_at_rest = _difference_from_nearest(candidate.thumbnail, previous) < _MIN_DIFFERENCE
            candidates.append(candidate)
            if is_at_rest and _difference_from_nearest(candidate.thumbnail, photos.thumbnails) >= _MIN_DIFFERENCE:
                photos.add(rgb)
                say(f"Photo {photos.count} of {count}. Move something, or press Ctrl-C to end.")
                if photos.count >= count:
                    break
            del candidates[:-_MAX_LIVE_CANDIDATES]
    return candidates


def _capture_recorded(frames: _SharpFrames, photos: _PhotoFolder, count: int) -> list[_Candidate]:
    """Saves the most varied sharp frames of a video or a folder, in a second pass. Returns all the sharp ones."""
    candidates = [candidate for candidate, _ in frames]
    min_sharpness = _MIN_RELATIVE_SHARPNESS * np.median([candidate.sharpness for candidate in candidates])
    sharp_candidates = [candidate for candidate in candidates if candidate.sharpness >= min_sharpness]
    frames.num_blurred += len(candidates) - len(sharp_candidates)

    stride = 1 + len(sharp_candidates) // (_CANDIDATES_PER_PHOTO * count)
    chosen = _choose_most_varied(sharp_candidates[::stride], photos.thumbnails, count - photos.count)
    for frame_index, (_, rgb) in enumerate(read_frames(frames.source, "Saving photos")):
        if frame_index in chosen:
            photos.add(rgb)
    return sharp_candidates


def sharpness(rgb: np.ndarray) -> float:
    """Returns the ratio of fine to coarse gradient energy, along the axis where it is lower. A shake blurs only one."""
    grey = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY).astype(np.float32)
    zoom = min(1.0, _SHARPNESS_SIDE / max(grey.shape))
    resized = cv2.resize(grey, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_AREA)
    fine = cv2.GaussianBlur(resized, (0, 0), 0.8)
    coarse = cv2.blur(fine, (9, 9))
    ratios = []
    for dx, dy in ((1, 0), (0, 1)):
        fine_energy = np.square(cv2.Sobel(fine, -1, dx, dy)).mean()
        coarse_energy = np.square(cv2.Sobel(coarse, -1, dx, dy)).mean()
        ratios.append(float(fine_energy / (coarse_energy + 1)))
    return min(ratios)


def _thumbnail(rgb: np.ndarray) -> np.ndarray:
    """Returns a (24, 32, 3) image of int16, so that it can be subtracted from another."""
    return cv2.resize(rgb, (_THUMBNAIL_WIDTH, _THUMBNAIL_HEIGHT), interpolation=cv2.INTER_AREA).astype(np.int16)


def _changed_pixels(thumbnail: np.ndarray, others: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
    """Returns a (N, pixels) bool mask of where each of N other thumbnails differs from this one."""
    colours = thumbnail.reshape(-1, 3)
    other_colours = np.reshape(others, (-1, *colours.shape))
    return np.abs(other_colours - colours).max(axis=2) > _CHANGE_THRESHOLD


def _difference_from_nearest(thumbnail: np.ndarray, others: Sequence[np.ndarray]) -> float:
    """Returns the fraction of pixels in which a thumbnail differs from the most similar other, or 1 without others."""
    return float(_changed_pixels(thumbnail, others).mean(axis=1).min(initial=1))


def _choose_most_varied(candidates: list[_Candidate], existing: list[np.ndarray], count: int) -> set[int]:
    """Returns up to `count` frame indices by farthest-point sampling, starting from the `existing` thumbnails."""
    thumbnails = [candidate.thumbnail for candidate in candidates]
    differences = np.array([_difference_from_nearest(thumbnail, existing) for thumbnail in thumbnails])
    chosen: set[int] = set()
    while len(chosen) < count and differences.max(initial=0) >= _MIN_DIFFERENCE:
        farthest = candidates[differences.argmax()]
        chosen.add(farthest.frame_index)
        differences = np.minimum(differences, _changed_pixels(farthest.thumbnail, thumbnails).mean(axis=1))
    return chosen


def _held_out_change(candidates: list[_Candidate], saved: list[np.ndarray]) -> float:
    """Returns the median difference from the nearest photo, over the candidates that differ from every photo."""
    stride = 1 + len(candidates) // _MAX_COMPARED_CANDIDATES
    differences = [_difference_from_nearest(candidate.thumbnail, saved) for candidate in candidates[::stride]]
    left_out = [difference for difference in differences if difference > 0]
    return float(np.median(left_out)) if left_out else 0.0


def _missing_photos(thumbnails: list[np.ndarray], count: int) -> list[str]:
    """Describes the photos that the user should still add."""
    # With their brightness made equal, a change of light does not count as a change of the scene.
    brightness = np.mean(thumbnails, axis=(1, 2, 3)) + 1
    equalized = np.array(thumbnails) * (np.median(brightness) / brightness)[:, None, None, None]
    ever_changes = _changed_pixels(np.median(equalized, axis=0), equalized).any(axis=0)
    pixels = pixel_centres((_THUMBNAIL_HEIGHT, _THUMBNAIL_WIDTH)).reshape(-1, 2)
    regions = region_indices(pixels, _THUMBNAIL_WIDTH, _THUMBNAIL_HEIGHT)
    is_static = np.bincount(regions, weights=ever_changes) < _MIN_CHANGED_PIXELS_PER_REGION

    missing = []
    if is_static.any():
        missing.append(f"something new at the image's {region_names(is_static)}")
    if brightness.max() < _MIN_BRIGHTNESS_RATIO * brightness.min():
        missing.append("brighter or darker light")
    if len(thumbnails) < count:
        missing.append(f"{count - len(thumbnails)} more, with the part, the clutter or the camera moved")
    return missing
