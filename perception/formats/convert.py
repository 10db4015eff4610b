"""Converts a dataset to plain BOP scenes or to COCO, for other tools. Images are copied, and never encoded again."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TextIO, TypedDict

import numpy as np

from perception.console import track
from perception.errors import require
from perception.formats.bop import InfoRecord, PoseRecord
from perception.formats.dataset import Dataset, ManifestInputs
from perception.formats.files import (
    atomic,
    check_version,
    copy_folder,
    expecting,
    locked,
    read_json,
    visible_entries,
    write_json,
)
from perception.formats.images import decode_image, encode_image
from perception.formats.model_metadata import StoredConfig
from perception.formats.shards import FrameFiles, RunLengths, decode_mask, frame_files

_PROGRESS_FILE = "converted.json"
_FORMAT_VERSION = 1

# Each of these names both a member of a frame, and a folder or file of a BOP scene.
_MASK_KINDS = ("mask", "mask_visib")
_RECORD_KINDS = ("gt", "gt_info", "camera", "workcell")  # The last is our own, and only workcell datasets have it.


class _Source(TypedDict):
    """Identifies a conversion: the target format, and the dataset."""

    to: str
    config: StoredConfig
    inputs: ManifestInputs


class _Progress(TypedDict):
    """The content of converted.json."""

    format_version: int
    source: _Source
    shards: dict[str, str]
    """The checksum of each shard that has been converted, by file name."""


class _CocoImage(TypedDict):
    id: int
    file_name: str
    width: int
    height: int


class _CocoAnnotation(TypedDict):
    """A COCO annotation, without its own id and its image's."""

    category_id: int
    bbox: list[int]
    area: int
    segmentation: RunLengths
    iscrowd: int


def convert_dataset(dataset: Dataset, form: str, out: Path) -> None:
    """Writes a dataset to `out` in the `form` "bop" or "coco".

    A second call resumes the first, and adds the shards that the dataset has gained since.
    """
    with locked(out):
        if form == "bop":
            _convert_new_shards(dataset, form, out, _write_bop_scene)
            copy_folder(dataset.folder / "models", out / "models")
        else:
            _convert_new_shards(dataset, form, out, _write_coco_images)
            with atomic(out / "annotations.json") as partial, partial.open("w") as file:
                _write_coco_labels(dataset, file)


def _convert_new_shards(dataset: Dataset, form: str, out: Path, convert_shard: Callable[[Path, Path], None]) -> None:
    manifest = dataset.manifest
    progress = _start_or_resume(out, _Source(to=form, config=manifest.config, inputs=manifest.inputs))
    for number in track(range(dataset.shard_count), "Converting", dataset.shard_count):
        shard = dataset.shard_path(number)
        checksum = manifest.shards[shard.name]["sha256"]
        if progress["shards"].get(shard.name) != checksum:
            convert_shard(shard, out)
            progress["shards"][shard.name] = checksum
            write_json(out / _PROGRESS_FILE, progress)


def _start_or_resume(out: Path, source: _Source) -> _Progress:
    path = out / _PROGRESS_FILE
    if not path.is_file():
        require(not visible_entries(out), f"{out} holds other files. Give an empty or new folder with --out.")
        progress = _Progress(format_version=_FORMAT_VERSION, source=source, shards={})
        write_json(path, progress)
        return progress

    progress = read_json(path)
    with expecting(path, "what `sim2real convert` wrote"):
        check_version(path, progress["format_version"], _FORMAT_VERSION)
        progress["shards"] = dict(progress["shards"])  # If it is malformed, this is where to find out.
        require(progress["source"] == source, f"{out} holds another conversion. Choose another --out.")
    return progress


def _write_bop_scene(shard: Path, out: Path) -> None:
    """Each shard becomes one scene."""
    scene = out / "train" / shard.stem.removeprefix("shard-")
    for folder in ("rgb", "depth", *_MASK_KINDS):
        (scene / folder).mkdir(parents=True, exist_ok=True)

    records: dict[str, dict[int, object]] = defaultdict(dict)  # By kind, and then by image id.
    for image_id, (_, files) in enumerate(frame_files(shard)):
        (scene / f"rgb/{image_id:06d}.jpg").write_bytes(files["rgb.jpg"])
        (scene / f"depth/{image_id:06d}.png").write_bytes(files["depth.png"])
        for kind in _MASK_KINDS:
            for index, runs in json.loads(files[f"{kind}.json"]).items():
                png = encode_image(decode_mask(runs) * np.uint8(255), ".png")
                (scene / kind / f"{image_id:06d}_{int(index):06d}.png").write_bytes(png)
        for kind in _RECORD_KINDS:
            if f"{kind}.json" in files:
                records[kind][image_id] = json.loads(files[f"{kind}.json"])
    for kind, by_image in records.items():
        write_json(scene / f"scene_{kind}.json", by_image)


def _coco_file_name(key: str) -> str:
    """Each shard gets a folder of its own, so that no folder grows huge."""
    return f"{key.replace('_', '/')}.jpg"


def _write_coco_images(shard: Path, out: Path) -> None:
    for key, files in frame_files(shard):
        path = out / "images" / _coco_file_name(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(files["rgb.jpg"])


def _coco_annotations(files: FrameFiles) -> Iterator[_CocoAnnotation]:
    """Yields an annotation for each instance in a frame that is at least partly visible."""
    poses: list[PoseRecord] = json.loads(files["gt.json"])
    infos: list[InfoRecord] = json.loads(files["gt_info.json"])
    visible_masks: dict[str, RunLengths] = json.loads(files["mask_visib.json"])
    for index, (pose, info) in enumerate(zip(poses, infos, strict=True)):
        if info["px_count_visib"]:
            yield _CocoAnnotation(
                category_id=pose["obj_id"],
                bbox=info["bbox_visib"],
                area=info["px_count_visib"],
                segmentation=visible_masks[str(index)],
                iscrowd=0,
            )


def _write_coco_labels(dataset: Dataset, file: TextIO) -> None:
    """Writes annotations.json piece by piece, since all the annotations together would fill the memory."""
    images: list[_CocoImage] = []
    annotation_id = 0
    file.write('{"annotations":[')
    for shard in track(range(dataset.shard_count), "Writing labels", dataset.shard_count):
        for key, files in frame_files(dataset.shard_path(shard)):
            image_id = len(images) + 1
            height, width = decode_image(files["depth.png"]).shape
            images.append(_CocoImage(id=image_id, file_name=_coco_file_name(key), width=width, height=height))
            for annotation in _coco_annotations(files):
                annotation_id += 1
                separator = "\n" if annotation_id == 1 else ",\n"
                record = {"id": annotation_id, "image_id": image_id, **annotation}
                file.write(separator + json.dumps(record, separators=(",", ":")))
    categories = [{"id": object_id, "name": f"obj_{object_id:06d}"} for object_id in dataset.object_ids]
    other_keys = json.dumps({"info": {}, "categories": categories, "images": images})
    file.write("],\n" + other_keys.removeprefix("{"))
