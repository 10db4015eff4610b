"""Sharp and varied photos, from a camera or a video."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from perception.console import say
from perception.errors import require
from perception.formats.cameras import write_camera
from perception.formats.images import IMAGE_SUFFIXES, list_images, read_images, write_image
from perception.formats.recordings import is_live, is_recording, read_frames
from perception.geometry.camera import Camera, pixel_centres
from perception.rig.regions import region_names, regions_of

_BURST = 5  # Frames of a video, of which only the sharpest is a candidate.
_BLURRED = 0.6  # Of the recent candidates' median sharpness.
_THUMBNAIL = (32, 24)
_CHANGED, _NEW = 20, 0.005  # Levels by which a thumbnail's cell changes; and the share of cells that makes a new photo.
_RECENT = 100
_EVEN_LIGHT = 1.15  # Between the brightest photo and the darkest.


class _Candidate(NamedTuple):
    number: int
    sharpness: float
    thumbnail: np.ndarray


def sharpness(rgb: np.ndarray) -> float:
    """Fine edges over coarse ones, in the direction where that is least: a shake blurs only one."""
    grey = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY).astype(np.float32)
    zoom = min(1.0, 960 / max(grey.shape))
    fine = cv2.GaussianBlur(cv2.resize(grey, None, None, zoom, zoom, cv2.INTER_AREA), (0, 0), 0.8)
    slopes = [[cv2.Sobel(it, -1, *axis) for axis in ((1, 0), (0, 1))] for it in (fine, cv2.blur(fine, (9, 9)))]
    return min(
        float(np.square(sharp).mean() / (np.square(soft).mean() + 1)) for sharp, soft in zip(*slopes, strict=True)
    )


def _thumbnail(rgb: np.ndarray) -> np.ndarray:
    return cv2.resize(rgb, _THUMBNAIL, interpolation=cv2.INTER_AREA).astype(np.int16)


def _changes(thumbnails: Iterable[np.ndarray], one: np.ndarray) -> np.ndarray:
    """(N, cells) bool."""
    return np.abs(np.reshape(list(thumbnails), (-1, one.size // 3, 3)) - one.reshape(-1, 3)).max(axis=2) > _CHANGED


def _gap(thumbnails: Iterable[np.ndarray], one: np.ndarray) -> float:
    """The share of its cells in which `one` differs from the most alike."""
    return float(_changes(thumbnails, one).mean(axis=1).min(initial=1))


def _sharp_frames(
    source: Path, size: tuple[int, int] | None, blurred: list[int]
) -> Iterator[tuple[_Candidate, np.ndarray]]:
    frames, recent = enumerate(read_frames(source, "Looking for sharp frames", size=size)), deque[float](maxlen=_RECENT)
    while burst := list(itertools.islice(frames, 1 if source.is_dir() and not is_recording(source) else _BURST)):
        sharp, number, rgb = max(((sharpness(rgb), at, rgb) for at, (_, rgb) in burst), key=lambda it: it[0])
        recent.append(sharp)
        if sharp < _BLURRED * np.median(recent):
            blurred.append(number)
        else:
            yield _Candidate(number, sharp, _thumbnail(rgb)), rgb


def _most_varied(candidates: list[_Candidate], earlier: list[np.ndarray], count: int) -> set[int]:
    """Each next one is the least like those before it."""
    thumbnails, chosen = [it.thumbnail for it in candidates], set[int]()
    gaps = np.array([_gap(earlier, it) for it in thumbnails])
    while len(chosen) < count and gaps.max(initial=0) >= _NEW:
        chosen.add((best := candidates[gaps.argmax()]).number)
        gaps = np.minimum(gaps, _changes(thumbnails, best.thumbnail).mean(axis=1))
    return chosen


def _missing(thumbnails: list[np.ndarray], wanted: int) -> list[str]:
    regions = regions_of(pixel_centres(_THUMBNAIL[::-1]).reshape(-1, 2), *_THUMBNAIL)
    light = np.mean(thumbnails, axis=(1, 2, 3)) + 1
    evened = np.array(thumbnails) * (np.median(light) / light)[:, None, None, None]
    still = np.bincount(regions, _changes(evened, np.median(evened, axis=0)).any(axis=0)) < 3
    return [
        *[f"something new at the image's {region_names(still)}"] * bool(still.any()),
        *["brighter or darker light"] * bool(light.max() < _EVEN_LIGHT * light.min()),
        *[f"{wanted} more, with the part, the clutter or the camera moved"] * (wanted > 0),
    ]


def capture_photos(source: Path, out: Path, count: int, camera: Camera | None = None) -> dict[str, Any]:
    """Adds to the photos in `out` until there are `count`. The `camera`, if it is known, is stored with them."""
    require(not (source.is_dir() and out.resolve().is_relative_to(source.resolve())), f"Give --out outside {source}.")
    present = list_images(out) if any(it.suffix.lower() in IMAGE_SUFFIXES for it in out.rglob("[!.]*")) else []
    saved = [_thumbnail(rgb) for _, rgb in read_images(present)]
    require(len(saved) < count, f"{out} already has {len(saved)} photos. Give a larger --count, or another --out.")
    names = (path for number in itertools.count() if not (path := out / f"{number:06d}.jpg").exists())
    before, blurred, live = len(saved), list[int](), is_live(source)
    candidates: list[_Candidate] = []

    def save(rgb: np.ndarray) -> None:
        if camera and not (out / "camera.json").exists() and camera.has_shape_of(*rgb.shape[1::-1]):
            write_camera(out / "camera.json", camera.resized(*rgb.shape[1::-1]))
        write_image(next(names), rgb)
        saved.append(_thumbnail(rgb))

    with suppress(*[KeyboardInterrupt] * live):
        for candidate, rgb in _sharp_frames(source, (camera.width, camera.height) if camera else None, blurred):
            candidates.append(candidate)
            # A live scene is saved once it has come to rest, and so without the hand that changed it.
            settled = len(candidates) > 1 and _gap([candidates[-2].thumbnail], candidate.thumbnail) < _NEW
            if live and settled and _gap(saved, candidate.thumbnail) >= _NEW:
                save(rgb)
                say(f"Photo {len(saved)} of {count}. Move something, or press Ctrl-C to end.")
                if len(saved) >= count:
                    break
            del candidates[: -10 * _RECENT * live]
    if not live:
        least = _BLURRED * np.median([it.sharpness for it in candidates])
        blurred += [it.number for it in candidates if it.sharpness < least]
        candidates = [it for it in candidates if it.sharpness >= least]
        chosen = _most_varied(candidates[:: 1 + len(candidates) // (20 * count)], saved, count - before)
        for number, (_, rgb) in enumerate(read_frames(source, "Saving photos")):
            if number in chosen:
                save(rgb)
    require(saved, f"{source} gave no sharp frame of a scene at rest. Keep it still for a moment.")
    gaps = [gap for it in candidates[:: 1 + len(candidates) // 500] if (gap := _gap(saved, it.thumbnail)) > 0]
    return {
        "photos": len(saved),
        "added": len(saved) - before,
        "blurred": len(blurred),
        "held_out_change": float(np.median(gaps)) if gaps else 0.0,
        "missing": _missing(saved, count - len(saved)),
    }
