"""Adds a task's goal and objects to a workcell, and checks that the task can still be done in it."""

import itertools
from dataclasses import replace
from pathlib import Path

import mujoco
import numpy as np

from perception.console import say
from perception.errors import require
from perception.formats.meshes import diameter_of, read_mesh
from perception.geometry.part import Mesh, Part
from perception.geometry.poses import rigid, rotation_about_z
from perception.robot.model.convex import convex_pieces
from perception.robot.model.objects import WorkcellObject
from perception.robot.model.workcell import Workcell
from perception.robot.sim.world import World
from perception.robot.tasks import Task
from perception.robot.tasks.hooks import checked
from perception.robot.tasks.layout import Box, SceneObject, TaskLayout

_GRID_SIZE = 12  # Points along each side of the region, at which it is checked for room.
_MIN_FREE_FRACTION = 0.15  # Of those points.
_MAX_OVERLAP = 0.001  # Metres by which two bodies may start inside each other.


def with_task_scene(workcell: Workcell, task: Task, checks: bool = True) -> Workcell:
    """The workcell with this task's goal and objects, in place of any that it had."""
    layout = TaskLayout(workcell)
    given_goal = task.goal(layout)
    goal = None if given_goal is None else checked(given_goal, (3,), task, "the goal").astype(float)

    described = task.objects(layout, None if goal is None else goal.copy())
    require(
        isinstance(described, list | tuple) and all(isinstance(item, SceneObject) for item in described),
        f"In the task {task.name}, objects must return a list of SceneObject.",
    )
    names = [item.name for item in described]
    require(len(set(names)) == len(names), f"The task {task.name} has the objects {names}. Give each its own name.")

    objects = tuple(_build_object(item, workcell.table_height) for item in described)
    workcell = replace(workcell, goal=goal, objects=objects)
    if checks and goal is not None:
        _check_goal(layout, task, goal, has_fixed_camera=workcell.camera_chain is None)
    if checks and objects:
        _check_room_for_part(workcell, task)
        _check_overlaps(workcell, task)
        for added in objects:
            x, y = added.base_from_object[:2, 3]
            say(f"The {added.name} is at x = {x:.3f} m and y = {y:.3f} m. On a real table, put it there.")
    return workcell


def _build_object(described: SceneObject, table_height: float) -> WorkcellObject:
    if described.mesh is None:
        mesh, pieces = _shape_of_boxes(list(described.boxes))
    else:
        mesh = _standing(read_mesh(Path(described.mesh), described.units))
        pieces = [piece + mesh.part.centre for piece in convex_pieces(mesh.part)]
    if described.colour is not None:
        mesh = Mesh(mesh.part, np.tile(np.array(described.colour, np.uint8), (len(mesh.part.vertices), 1)))
    return WorkcellObject(
        name=described.name,
        mesh=mesh,
        pieces=pieces if described.collides else [],
        base_from_object=rigid(rotation_about_z(described.yaw), np.append(described.position, table_height)),
        mass=None if described.mass is None else float(described.mass),
        position_error=float(described.position_error),
    )


def _shape_of_boxes(boxes: list[Box]) -> tuple[Mesh, list[np.ndarray]]:
    """The boxes as one mesh, and the corners (8, 3) of each."""
    import trimesh

    surfaces = []
    for box in boxes:
        size = np.array(box.size, float)
        centre = size * (0, 0, 0.5) if box.centre is None else np.array(box.centre, float)
        surfaces.append(trimesh.creation.box(size, rigid(translation=centre)))
    whole = trimesh.util.concatenate(surfaces)
    vertices = np.array(whole.vertices)
    mesh = Mesh(Part(vertices, np.array(whole.faces), diameter_of(vertices)))
    return mesh, [np.array(surface.vertices) for surface in surfaces]


def _standing(mesh: Mesh) -> Mesh:
    """The mesh with its origin under the middle of its footprint."""
    part = mesh.part
    origin = np.append(part.centre[:2], part.vertices[:, 2].min())
    return replace(mesh, part=Part(part.vertices - origin, part.faces, part.diameter))


def _check_goal(layout: TaskLayout, task: Task, goal: np.ndarray, has_fixed_camera: bool) -> None:
    subject = f"the goal of {task.name}, {goal.round(3).tolist()}"
    require(
        layout.can_reach(goal, pointing_down=task.touches_part),
        f"The arm cannot reach {subject}. Move it with the task's keys, which --print-config lists.",
    )
    require(
        not has_fixed_camera or layout.is_in_view(goal),
        f"The camera does not see {subject}, so the policy would lose the part and stop. Move the goal with the "
        "task's keys, or change workcell.mount.",
    )


def _check_room_for_part(workcell: Workcell, task: Task) -> None:
    xs, ys = np.linspace(workcell.region[0], workcell.region[1], _GRID_SIZE).T
    positions = np.array(list(itertools.product(xs, ys)))
    free_fraction = workcell.can_start_at(positions).mean()
    require(
        free_fraction >= _MIN_FREE_FRACTION,
        f"The objects of {task.name} leave the part only {free_fraction:.0%} of the region to start in. Move them "
        "with the task's keys, or change workcell.region.",
    )


def _check_overlaps(workcell: Workcell, task: Task) -> None:
    """Refuses an object that starts inside the arm at its home pose, or a free one inside anything."""
    model = World(replace(workcell, pieces=[]), task.control_hz).model
    data = mujoco.MjData(model)
    data.qpos[: workcell.arm.model.nq] = workcell.arm.qpos(workcell.home[None])[0]
    mujoco.mj_forward(model, data)
    first_object = workcell.arm.model.nbody
    for contact in data.contact:
        other, body = np.sort(model.geom_bodyid[contact.geom])
        obstacle = model.body(other).name if other else "the table"
        require(
            body < first_object or contact.dist > -_MAX_OVERLAP,
            f"In {task.name}, {model.body(body).name} starts inside {obstacle}. "
            "Move it with the task's keys, or change workcell.home.",
        )
