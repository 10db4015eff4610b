"""A dataset as plain BOP scenes or as COCO, for other tools. Images are copied, never encoded again."""

import json
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from perception.console import track
from perception.errors import require
from perception.formats.dataset import Dataset
from perception.formats.files import atomic, check_version, expecting, locked, read_json, visible_entries, write_json
from perception.formats.images import decode_image, encode_image
from perception.formats.shards import decode_mask, frame_files

_RECORD = "converted.json"
_FORMAT_VERSION = 1


def _write_bop_scene(shard: Path, out: Path) -> None:
    scene = out / "train" / shard.stem.removeprefix("shard-")
    records: dict[str, dict[int, Any]] = {"gt": {}, "gt_info": {}, "camera": {}}
    for name in ("rgb", "depth", "mask", "mask_visib"):
        (scene / name).mkdir(parents=True, exist_ok=True)
    for number, (_, files) in enumerate(frame_files(shard)):
        (scene / f"rgb/{number:06d}.jpg").write_bytes(files["rgb.jpg"])
        (scene / f"depth/{number:06d}.png").write_bytes(files["depth.png"])
        for name in ("mask", "mask_visib"):
            for index, runs in json.loads(files[f"{name}.json"]).items():
                image = encode_image(decode_mask(runs) * np.uint8(255), ".png")
                (scene / name / f"{number:06d}_{int(index):06d}.png").write_bytes(image)
        for name, by_image in records.items():
            by_image[number] = json.loads(files[f"{name}.json"])
    for name, by_image in records.items():
        write_json(scene / f"scene_{name}.json", by_image)


def _coco_image(key: str) -> str:
    """A folder for each shard, so that none grows huge."""
    return f"{key.replace('_', '/')}.jpg"


def _write_coco_images(shard: Path, out: Path) -> None:
    for key, files in frame_files(shard):
        path = out / "images" / _coco_image(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(files["rgb.jpg"])


def _coco_annotations(files: dict[str, bytes]) -> Iterator[dict[str, Any]]:
    poses, infos, masks = (json.loads(files[f"{name}.json"]) for name in ("gt", "gt_info", "mask_visib"))
    for index, (pose, info) in enumerate(zip(poses, infos, strict=True)):
        if info["px_count_visib"]:
            yield {
                "category_id": pose["obj_id"],
                "bbox": info["bbox_visib"],
                "area": info["px_count_visib"],
                "segmentation": masks[str(index)],
                "iscrowd": 0,
            }


def _write_coco_labels(dataset: Dataset, file: TextIO) -> None:
    """Annotations are written as they are read: all of them together would fill the memory."""
    images: list[dict[str, Any]] = []
    count = 0
    file.write('{"annotations":[')
    for shard in track(range(dataset.shard_count), "Writing labels", dataset.shard_count):
        for key, files in frame_files(dataset.shard_path(shard)):
            height, width = decode_image(files["depth.png"]).shape
            images.append({"id": len(images) + 1, "file_name": _coco_image(key), "width": width, "height": height})
            for annotation in _coco_annotations(files):
                count += 1
                record = {"id": count, "image_id": len(images), **annotation}
                file.write("," * (count > 1) + "\n" + json.dumps(record, separators=(",", ":")))
    categories = [{"id": number, "name": f"obj_{number:06d}"} for number in dataset.object_ids]
    rest = {"info": {}, "categories": categories, "images": images}
    file.write("],\n" + json.dumps(rest).removeprefix("{"))


def _convert_shards(dataset: Dataset, form: str, out: Path, write: Callable[[Path, Path], None]) -> None:
    """Those that an earlier conversion has not finished."""
    manifest, path = dataset.manifest, out / _RECORD
    source = {"to": form, "config": manifest.config, "inputs": manifest.inputs}
    record: dict[str, Any] = {"format_version": _FORMAT_VERSION, "source": source, "shards": {}}
    if path.is_file():
        record = read_json(path)
        with expecting(path, "what `sim2real convert` wrote"):
            check_version(path, record["format_version"], _FORMAT_VERSION)
            record["shards"] = dict(record["shards"])
            require(record["source"] == source, f"{out} holds another conversion. Choose another --out.")
    else:
        require(not visible_entries(out), f"{out} holds other files. Give an empty or new folder with --out.")
        write_json(path, record)
    for number in track(range(dataset.shard_count), "Converting", dataset.shard_count):
        shard = dataset.shard_path(number)
        checksum = manifest.shards[shard.name]["sha256"]
        if record["shards"].get(shard.name) != checksum:
            write(shard, out)
            record["shards"][shard.name] = checksum
            write_json(path, record)


def convert_dataset(dataset: Dataset, form: str, out: Path) -> None:
    """`form` is bop or coco. It resumes, and adds the shards that the dataset has gained."""
    with locked(out):
        if form == "bop":
            _convert_shards(dataset, form, out, _write_bop_scene)
            shutil.copytree(dataset.folder / "models", out / "models", dirs_exist_ok=True)
        else:
            _convert_shards(dataset, form, out, _write_coco_images)
            with atomic(out / "annotations.json") as partial, partial.open("w") as file:
                _write_coco_labels(dataset, file)
