"""BOP-webdataset tar shards."""

import io
import json
import tarfile
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from perception.formats.bop import Frame, Instance, Target, camera_record, info_record, pose_from_record, pose_record
from perception.formats.images import decode_image, encode_image
from perception.geometry.camera import NO_DISTORTION, Camera

_BLOCK = tarfile.BLOCKSIZE
_BLANK_HEADER = tarfile.TarInfo().tobuf(tarfile.USTAR_FORMAT)
_REST_OF_CHECKSUM = sum(b" " * 8 + _BLANK_HEADER[156:])


def encode_mask(mask: np.ndarray) -> dict[str, list[int]]:
    """COCO's uncompressed run lengths: column by column, starting with a run of zeros."""
    flat = mask.ravel(order="F")
    ends = np.concatenate([[0] * (1 + bool(flat[0])), np.flatnonzero(flat[1:] != flat[:-1]) + 1, [flat.size]])
    return {"counts": (ends[1:] - ends[:-1]).tolist(), "size": list(mask.shape)}


def decode_mask(runs: dict[str, list[int]]) -> np.ndarray:
    return np.repeat(np.arange(len(runs["counts"])) % 2 == 1, runs["counts"]).reshape(runs["size"], order="F")


def _encode(frame: Frame, depth_step: float) -> dict[str, bytes]:
    steps = np.rint(frame.depth / depth_step)
    records: dict[str, Any] = {
        "camera": camera_record(frame.camera) | {"depth_scale": depth_step * 1000},
        "gt": [pose_record(instance) for instance in frame.instances],
        "gt_info": [info_record(instance) for instance in frame.instances],
        "mask": {index: encode_mask(instance.mask) for index, instance in enumerate(frame.instances)},
        "mask_visib": {index: encode_mask(instance.visible) for index, instance in enumerate(frame.instances)},
    }
    return {
        "rgb.jpg": encode_image(frame.rgb, ".jpg"),
        "depth.png": encode_image(np.where(steps <= 65535, steps, 0).astype(np.uint16), ".png"),
        **{f"{name}.json": json.dumps(value, separators=(",", ":")).encode() for name, value in records.items()},
    }


def _decode(files: dict[str, bytes]) -> Frame:
    rgb = decode_image(files["rgb.jpg"])
    camera, poses, masks, visible = (
        json.loads(files[f"{name}.json"]) for name in ("camera", "gt", "mask", "mask_visib")
    )
    return Frame(
        rgb,
        decode_image(files["depth.png"]) * np.float32(camera["depth_scale"] / 1000),
        Camera.from_matrix(camera["cam_K"], rgb.shape[1], rgb.shape[0], camera.get("distortion", NO_DISTORTION)),
        [
            Instance(pose["obj_id"], pose_from_record(pose), decode_mask(masks[str(at)]), decode_mask(visible[str(at)]))
            for at, pose in enumerate(poses)
        ],
    )


def _header(name: str, size: int) -> bytes:
    """As tarfile writes it, in a tenth of the time."""
    start = name.encode().ljust(100, b"\0") + _BLANK_HEADER[100:124] + b"%011o\0" % size + _BLANK_HEADER[136:148]
    return start + b"%06o\0 " % (sum(start) + _REST_OF_CHECKSUM) + _BLANK_HEADER[156:]


def encode_shard(number: int, frames: Iterable[Frame], depth_step: float) -> bytes:
    """Keys are `SHARD_FRAME`, as BOP's are `SCENE_IMAGE`. `depth_step` is the metres in one depth count."""
    shard = io.BytesIO()
    for index, frame in enumerate(frames):
        for suffix, content in _encode(frame, depth_step).items():
            name = f"{number:06d}_{index:06d}.{suffix}"
            shard.writelines([_header(name, len(content)), content, bytes(-len(content) % _BLOCK)])
    shard.write(bytes(2 * _BLOCK + -(shard.tell() + 2 * _BLOCK) % tarfile.RECORDSIZE))
    return shard.getvalue()


def _members(file: BinaryIO) -> Iterator[tuple[int, str, str, bytes]]:
    """Offset, key, suffix and content of each member. Ten times as fast as tarfile, for our plain headers."""
    while (header := file.read(_BLOCK))[:1].strip(b"\0"):
        offset = file.tell() - _BLOCK
        key, _, suffix = header[:100].rstrip(b"\0").decode().partition(".")
        size = int(header[124:135], 8)
        yield offset, key, suffix, file.read(size + -size % _BLOCK)[:size]


def frame_files(path: Path) -> Iterator[tuple[str, dict[str, bytes]]]:
    """Each frame's key, and its members by suffix."""
    with path.open("rb") as file:
        for key, members in groupby(_members(file), lambda member: member[1]):
            yield key, {suffix: content for _, _, suffix, content in members}


def frame_offsets(path: Path) -> list[int]:
    """Where each frame starts, and where the last ends."""
    starts: dict[str, int] = {}
    with path.open("rb") as file:
        for offset, key, _, _ in _members(file):
            starts.setdefault(key, offset)
    return [*starts.values(), path.stat().st_size]


def _read_files(path: Path, start: int, end: int) -> dict[str, bytes]:
    with path.open("rb") as file:
        file.seek(start)
        span = io.BytesIO(file.read(end - start))
    return {suffix: content for _, _, suffix, content in _members(span)}


def read_frame(path: Path, start: int, end: int) -> Frame:
    return _decode(_read_files(path, start, end))


def read_poses(path: Path, start: int, end: int) -> list[Target]:
    """A frame's poses and visible shares, without the cost of decoding its images."""
    files = _read_files(path, start, end)
    records = zip(json.loads(files["gt.json"]), json.loads(files["gt_info.json"]), strict=True)
    return [Target(pose["obj_id"], pose_from_record(pose), info["visib_fract"], None) for pose, info in records]
