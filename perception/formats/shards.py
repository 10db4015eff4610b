"""Tar shards in the BOP-webdataset layout, in which each frame is seven members named `KEY.SUFFIX`.

A frame of a workcell dataset has an eighth, `workcell.json`.
The tar headers are written and read here, because the `tarfile` module takes ten times as long.
"""

import io
import json
import math
import tarfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypedDict

import numpy as np

from perception.formats.bop import (
    MM_PER_METRE,
    CameraRecord,
    Frame,
    InfoRecord,
    Instance,
    PoseRecord,
    Target,
    camera_record,
    info_records,
    pose_from_record,
    pose_record,
)
from perception.formats.images import decode_image, encode_image
from perception.formats.workcell_labels import WorkcellLabels
from perception.geometry.camera import NO_DISTORTION, Camera
from perception.geometry.part import Part

FrameFiles = dict[str, bytes]
"""The content of one frame's members, by suffix, such as "rgb.jpg"."""

_MAX_DEPTH_COUNT = 65535  # The largest value in a 16-bit PNG.

# The layout of a ustar header. Its other fields are the same for all members, and are copied from a blank one.
_NAME_LENGTH = 100
_SIZE_START = 124  # Eleven octal digits and a zero byte.
_SIZE_END = 136
_CHECKSUM_START = 148
_CHECKSUM_END = 156
_BLANK_HEADER = tarfile.TarInfo().tobuf(tarfile.USTAR_FORMAT)
_MODE_AND_OWNER = _BLANK_HEADER[_NAME_LENGTH:_SIZE_START]
_MODIFICATION_TIME = _BLANK_HEADER[_SIZE_END:_CHECKSUM_START]
_HEADER_TAIL = _BLANK_HEADER[_CHECKSUM_END:]
_TAIL_CHECKSUM = sum(b" " * 8 + _HEADER_TAIL)  # The checksum's own field counts as spaces.


class RunLengths(TypedDict):
    """A mask in COCO's uncompressed run-length encoding."""

    counts: list[int]
    """The lengths of alternating runs, column by column. The first is a run of zeros, and may be empty."""
    size: list[int]
    """The height and the width."""


class _WorkcellRecord(TypedDict):
    """The content of workcell.json: a frame's `WorkcellLabels`, in metres. JSON has no NaN, so null stands for it."""

    camera_index: int
    arm_mask: RunLengths
    keypoints: list[list[float | None]]
    state: list[float | None]
    joints: list[float]


class FrameLocation(NamedTuple):
    """The range of bytes that one frame takes up in a shard."""

    shard: Path
    start: int
    end: int


class _Member(NamedTuple):
    offset: int
    """Of its header, in bytes."""
    key: str
    suffix: str
    content: bytes


def encode_mask(mask: np.ndarray) -> RunLengths:
    """Encodes an (H, W) bool mask."""
    pixels = mask.ravel(order="F")
    changes = np.flatnonzero(pixels[1:] != pixels[:-1]) + 1
    first_boundaries = [0, 0] if pixels[0] else [0]
    boundaries = np.concatenate([first_boundaries, changes, [pixels.size]])
    return {"counts": (boundaries[1:] - boundaries[:-1]).tolist(), "size": list(mask.shape)}


def decode_mask(runs: RunLengths) -> np.ndarray:
    """The inverse of `encode_mask`."""
    run_values = np.arange(len(runs["counts"])) % 2 == 1
    return np.repeat(run_values, runs["counts"]).reshape(runs["size"], order="F")


def encode_shard(number: int, frames: Iterable[Frame], parts: Sequence[Part], depth_step: float) -> bytes:
    """Packs frames into a tar file. Their keys are `SHARD_FRAME`, as BOP's are `SCENE_IMAGE`.

    Args:
        number: The shard's number in its dataset.
        frames: The shard's frames, in order.
        parts: Those that the frames show.
        depth_step: The metres in one count of the 16-bit depth images.
    """
    shard = io.BytesIO()
    for index, frame in enumerate(frames):
        for suffix, content in _encode_frame(frame, parts, depth_step).items():
            shard.write(_tar_header(f"{number:06d}_{index:06d}.{suffix}", len(content)))
            shard.write(content)
            shard.write(bytes(_padding(len(content), tarfile.BLOCKSIZE)))
    shard.write(bytes(2 * tarfile.BLOCKSIZE))  # Two empty blocks end an archive.
    shard.write(bytes(_padding(shard.tell(), tarfile.RECORDSIZE)))
    return shard.getvalue()


def frame_files(path: Path) -> Iterator[tuple[str, FrameFiles]]:
    """Yields the key and the members of each frame in a shard."""
    with path.open("rb") as file:
        for key, members in groupby(_read_members(file), lambda member: member.key):
            yield key, {member.suffix: member.content for member in members}


def frame_offsets(path: Path) -> list[int]:
    """The byte at which each frame of a shard starts, and then the shard's size."""
    starts: dict[str, int] = {}
    with path.open("rb") as file:
        for member in _read_members(file):
            starts.setdefault(member.key, member.offset)
    return [*starts.values(), path.stat().st_size]


def read_frame(location: FrameLocation) -> Frame:
    files = _read_frame_files(location)
    rgb = decode_image(files["rgb.jpg"])
    height, width = rgb.shape[:2]

    intrinsics: CameraRecord = json.loads(files["camera.json"])
    matrix = np.array(intrinsics["cam_K"])
    camera = Camera.from_matrix(matrix, width, height, intrinsics.get("distortion", NO_DISTORTION))
    depth = decode_image(files["depth.png"]) * np.float32(intrinsics["depth_scale"] / MM_PER_METRE)

    poses: list[PoseRecord] = json.loads(files["gt.json"])
    full_masks: dict[str, RunLengths] = json.loads(files["mask.json"])
    visible_masks: dict[str, RunLengths] = json.loads(files["mask_visib.json"])
    instances = [
        Instance(
            object_id=pose["obj_id"],
            camera_from_part=pose_from_record(pose),
            mask=decode_mask(full_masks[str(index)]),
            visible=decode_mask(visible_masks[str(index)]),
        )
        for index, pose in enumerate(poses)
    ]
    workcell = _decode_workcell(files["workcell.json"]) if "workcell.json" in files else None
    return Frame(rgb, depth, camera, instances, workcell)


def read_poses(location: FrameLocation) -> list[Target]:
    """Reads a frame's poses, without the cost of decoding its images.

    The visible fractions are of what lies within the image, so they measure occlusion alone.
    """
    files = _read_frame_files(location)
    poses: list[PoseRecord] = json.loads(files["gt.json"])
    infos: list[InfoRecord] = json.loads(files["gt_info.json"])
    targets = []
    for pose, info in zip(poses, infos, strict=True):
        visible_fraction = info["px_count_visib"] / max(info["px_count_valid"], 1)
        targets.append(Target(pose["obj_id"], pose_from_record(pose), visible_fraction, visible_mask=None))
    return targets


def _encode_frame(frame: Frame, parts: Sequence[Part], depth_step: float) -> FrameFiles:
    depth_counts = np.rint(frame.depth / depth_step)
    depth_image = np.where(depth_counts <= _MAX_DEPTH_COUNT, depth_counts, 0).astype(np.uint16)
    intrinsics = camera_record(frame.camera)
    intrinsics["depth_scale"] = depth_step * MM_PER_METRE
    instances = frame.instances
    files = {
        "rgb.jpg": encode_image(frame.rgb, ".jpg"),
        "depth.png": encode_image(depth_image, ".png"),
        "camera.json": _compact_json(intrinsics),
        "gt.json": _compact_json([pose_record(instance) for instance in instances]),
        "gt_info.json": _compact_json(info_records(frame, parts)),
        "mask.json": _encode_masks([instance.mask for instance in instances]),
        "mask_visib.json": _encode_masks([instance.visible for instance in instances]),
    }
    if frame.workcell is not None:
        files["workcell.json"] = _encode_workcell(frame.workcell)
    return files


def _encode_workcell(labels: WorkcellLabels) -> bytes:
    record: _WorkcellRecord = {
        "camera_index": labels.camera_index,
        "arm_mask": encode_mask(labels.arm_mask),
        "keypoints": [_nan_to_null(keypoint) for keypoint in labels.keypoints],
        "state": _nan_to_null(labels.state),
        "joints": labels.joints.tolist(),
    }
    return _compact_json(record)


def _decode_workcell(content: bytes) -> WorkcellLabels:
    record: _WorkcellRecord = json.loads(content)
    return WorkcellLabels(
        camera_index=record["camera_index"],
        arm_mask=decode_mask(record["arm_mask"]),
        keypoints=np.array(record["keypoints"], float),  # None becomes NaN.
        state=np.array(record["state"], float),
        joints=np.array(record["joints"], float),
    )


def _nan_to_null(values: np.ndarray) -> list[float | None]:
    return [None if math.isnan(value) else value for value in values.tolist()]


def _encode_masks(masks: list[np.ndarray]) -> bytes:
    return _compact_json({index: encode_mask(mask) for index, mask in enumerate(masks)})


def _compact_json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _padding(size: int, multiple: int) -> int:
    """The number of bytes that bring `size` up to a multiple."""
    return -size % multiple


def _tar_header(name: str, size: int) -> bytes:
    """The same bytes as `tarfile` writes for a member."""
    name_field = name.encode().ljust(_NAME_LENGTH, b"\0")
    size_field = b"%011o\0" % size
    head = name_field + _MODE_AND_OWNER + size_field + _MODIFICATION_TIME
    checksum_field = b"%06o\0 " % (sum(head) + _TAIL_CHECKSUM)
    return head + checksum_field + _HEADER_TAIL


def _read_members(file: BinaryIO) -> Iterator[_Member]:
    """Reads members up to the end of the archive or of the file. It knows only the headers that `_tar_header` makes."""
    while True:
        header = file.read(tarfile.BLOCKSIZE)
        if not header or header[0] == 0:
            return
        offset = file.tell() - tarfile.BLOCKSIZE
        name = header[:_NAME_LENGTH].rstrip(b"\0").decode()
        key, _, suffix = name.partition(".")
        size = int(header[_SIZE_START : _SIZE_END - 1], 8)
        padded_content = file.read(size + _padding(size, tarfile.BLOCKSIZE))
        yield _Member(offset, key, suffix, padded_content[:size])


def _read_frame_files(location: FrameLocation) -> FrameFiles:
    with location.shard.open("rb") as file:
        file.seek(location.start)
        content = file.read(location.end - location.start)
    return {member.suffix: member.content for member in _read_members(io.BytesIO(content))}
