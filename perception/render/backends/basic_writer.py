"""`--from-replicator`: training views from the frames that Replicator's BasicWriter has written."""

from functools import partial
from pathlib import Path

import numpy as np

from perception.console import track
from perception.errors import require
from perception.formats.basic_writer import Box, WrittenFrame, choose_class, find_frames
from perception.formats.bop import MIN_VISIBLE_FRACTION, SceneImage
from perception.geometry.camera import Camera
from perception.geometry.part import Part
from perception.geometry.poses import rigid
from perception.render.backends.labelled_views import Label, LabelledViews
from perception.render.config import RenderConfig

_SIZE_TOLERANCE = 0.02  # Diameters.


def basic_writer_frames(folder: Path, label: str | None, part: Part, config: RenderConfig) -> LabelledViews:
    """The labelled prim must have the mesh's axes. Its origin is free, since the boxes' centres are matched."""
    frames = find_frames(folder)
    class_name = choose_class(frames, label)
    box_from_part = rigid(translation=-(part.vertices.min(axis=0) + part.vertices.max(axis=0)) / 2)
    labels = []
    for index, frame in enumerate(track(frames, "Reading labels", len(frames))):
        camera, camera_from_world = frame.read_camera()
        image = SceneImage(index, frame.image, camera.matrix)
        for box in frame.read_boxes(class_name):
            _require_same_size(box, part, frame)
            camera_from_box = camera_from_world @ box.world_from_box
            if _is_in_view(camera_from_box[:3, 3], camera) and 1 - box.occlusion >= MIN_VISIBLE_FRACTION:
                read_mask = partial(frame.read_mask, class_name, box.prim) if frame.has_mask else None
                labels.append(Label(image, camera_from_box @ box_from_part, 1 - box.occlusion, read_mask))
    require(labels, f"No frame in {folder} has a 3D box of a visible {class_name}. Give the part's class with --label.")
    return LabelledViews(labels, folder, part, config, "--from-replicator")


def _require_same_size(box: Box, part: Part, frame: WrittenFrame) -> None:
    mesh_size = np.ptp(part.vertices, axis=0)
    require(
        np.abs(box.size - mesh_size).max() <= _SIZE_TOLERANCE * part.diameter,
        f"In {frame.image.name}, {box.prim or 'the part'} is {_in_millimetres(box.size)} along its own axes, and "
        f"the mesh is {_in_millimetres(mesh_size)}. Give --mesh the file that the prim refers to, in its --units, and "
        "do not randomize the part's scale.",
    )


def _in_millimetres(size: np.ndarray) -> str:
    return " x ".join(f"{1000 * side:.0f}" for side in size) + " mm"


def _is_in_view(point: np.ndarray, camera: Camera) -> bool:
    if point[2] <= 0:
        return False
    x, y = camera.project(point)
    return bool(0 <= x < camera.width and 0 <= y < camera.height)
