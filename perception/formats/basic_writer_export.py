"""Turns BasicWriter's frames into a plain folder of images, on which `fit` trains a visuomotor encoder."""

import csv
import io
import shutil
from pathlib import Path

import numpy as np

from perception.console import say, track
from perception.errors import require
from perception.formats.basic_writer import choose_class, find_frames
from perception.formats.files import write_bytes
from perception.formats.image_folders import LABELS, MASKS
from perception.formats.images import write_image


def write_image_folder(source: Path, label: str | None, out: Path, max_frames: int | None) -> None:
    """Segmentations become `masks/`, and 3D boxes the part's centre in `labels.csv`. `out` appears once it is whole."""
    require(not out.exists() or not any(out.iterdir()), f"{out} holds other files. Give a new folder with --out.")
    frames = find_frames(source)[:max_frames]
    has_masks = frames[0].has_mask
    has_boxes = "bounding_box_3d" in frames[0].files
    class_name = choose_class(frames, label) if has_masks or has_boxes or label else ""

    partial = out.with_name(f".{out.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    table = io.StringIO()
    writer = csv.writer(table)
    writer.writerow(["file", "part_x", "part_y", "part_z"])
    positions = 0
    for index, frame in enumerate(track(frames, "Importing", len(frames))):
        name = f"images/{index:06d}{frame.image.suffix}"
        write_bytes(partial / name, frame.image.read_bytes())
        if has_masks:
            write_image(partial / MASKS / f"{index:06d}.png", frame.read_mask(class_name) * np.uint8(255))
        boxes = frame.read_boxes(class_name) if has_boxes else []
        centre = boxes[0].world_from_box[:3, 3].round(6).tolist() if len(boxes) == 1 else [""] * 3
        positions += len(boxes) == 1
        writer.writerow([name, *centre])
    if positions:
        write_bytes(partial / LABELS, table.getvalue().encode())
    if has_boxes and positions < len(frames):
        say(f"{len(frames) - positions:,} frames have no {class_name}, or several, and so get no position.")
    partial.replace(out)
