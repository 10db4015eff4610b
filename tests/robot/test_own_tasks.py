"""Tasks from outside the package, and the objects that tasks add."""

import sys
from dataclasses import replace

import numpy as np
import pytest

from perception.errors import UserError
from perception.formats.configs import build, to_stored
from perception.robot.config import WorkcellConfig
from perception.robot.envs.environment import Environment
from perception.robot.envs.layout import lay_out_workcell
from perception.robot.envs.preflight import check_task_methods
from perception.robot.envs.workcell_renderer import WorkcellRenderer
from perception.robot.model.workcell import Workcell
from perception.robot.tasks.place import Place
from perception.tasks import Task

MODULE = """
from dataclasses import dataclass
import numpy as np
from perception.tasks import Box, SceneObject, Task, reward

@dataclass(frozen=True)
class Topple(Task):
    seconds: float = 1.0
    block_x: float = 0.5
    touches_part = True

    def objects(self, layout, goal):
        boxes = [Box((0.02, 0.02, 0.04), centre=(0, 0, 0.05))]
        return [SceneObject(name="block", position=(self.block_x, 0), boxes=boxes, mass=0.02, colour=(255, 0, 255))]

    @reward(weight=2.0)
    def low(self, state):
        return -state.object_position("block")[:, 2]

    def success(self, state):
        return state.object_position("block")[:, 2] < -0.02
"""


@pytest.fixture
def load_task(tmp_path, monkeypatch):
    """Writes MODULE into the working folder, with one edit, and builds its task from config keys."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def load(old="", new="", **keys):
        (tmp_path / "my_task.py").write_text(MODULE.replace(old, new))
        return build(Task, {"name": "my_task:Topple"} | keys, "test")

    yield load
    sys.modules.pop("my_task", None)


def test_a_task_has_its_own_keys_weights_and_free_body(load_task, cube, rng):
    task = load_task(block_x=0.52, reward_weights={"low": 10})
    assert build(Task, to_stored(task), "test") == task
    stored = lay_out_workcell(WorkcellConfig(), task, cube).to_stored()
    workcell = Workcell.from_stored(stored, cube, "test")
    environment = Environment(workcell, task, 2, rng)
    assert not environment.succeeded().any()

    for _ in range(task.steps):  # The block's shape starts 3 cm above the table, and falls.
        environment.step(np.tile(workcell.home, (2, 1)))

    assert environment.base_from_objects[0, 0, :3, 3] == pytest.approx([0.52, 0, -0.03], abs=2e-3)
    assert environment.rewards()["low"] == pytest.approx([0.3, 0.3], abs=0.02)
    assert environment.succeeded().all()


def test_the_camera_sees_an_object(load_task, cube, rng):
    workcell = lay_out_workcell(WorkcellConfig(), load_task(block_x=0.43), cube)
    renderer = WorkcellRenderer(workcell, None, rng)
    base_from_part = workcell.place_part(rng)
    scene = renderer.sample_scene(base_from_part, rng)
    moved = workcell.base_from_objects.copy()
    moved[:, 0, 3] = -5
    here, away = (
        renderer.render(scene, base_from_part, workcell.home, np.random.default_rng(0), base_from_objects=poses).depth
        for poses in (workcell.base_from_objects, moved)
    )
    centre_in_camera = np.linalg.inv(workcell.mount_from_camera) @ (0.43, 0, 0.05, 1)
    x, y = workcell.camera.project(centre_in_camera[:3]).round().astype(int)
    assert here[y, x] == pytest.approx(centre_in_camera[2], abs=0.025)
    assert away[y, x] > here[y, x] + 0.03


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("class Topple", "class Other", "has no Topple"),
        ("import numpy", "import numpi", "cannot be loaded"),
        ("@dataclass(frozen=True)", "", "does not make seconds a config key"),
        ("seconds: float =", "seconds =", "does not make seconds a config key"),
        ("@reward(weight=2.0)", "", "has no reward term"),
        ("def success", "def succeeds", "has no method success"),
        ("[:, 2]\n\n    def", "\n\n    def", r"low has the shape \(5, 3\)"),
        ("[:, 2]\n\n    def", "[:, 2] * np.nan\n\n    def", "low is NaN"),
        ("< -0.02", "", "success gives float64"),
        ('-state.object_position("block")', '-state.object_position("box")', "asks for the object box. It has block"),
        ("(self.block_x, 0)", "(0, 0)", "starts inside"),
    ],
)
def test_a_mistake_in_a_task_is_named_before_training(old, new, message, load_task, cube):
    with pytest.raises(UserError, match=message):
        task = load_task(old, new)
        check_task_methods(lay_out_workcell(WorkcellConfig(), task, cube), task)


@pytest.mark.parametrize("name", ["../my_task:Topple", "my_task.py:Topple", "pip.__main__:Topple"])
def test_a_stored_name_cannot_run_a_file_or_a_program(name):
    with pytest.raises(UserError, match="as Python imports it"):
        build(Task, {"name": name}, "test")


@pytest.fixture(scope="module")
def place_workcell(cube):
    return lay_out_workcell(WorkcellConfig(), Place(), cube)


@pytest.mark.parametrize(("offset", "succeeds"), [(0.0, True), (0.03, True), (0.09, False)])
def test_place_succeeds_only_with_the_part_at_rest_in_the_tray(offset, succeeds, place_workcell, rng):
    environment = Environment(place_workcell, Place(), 1, rng)
    base_from_part = place_workcell.place_part(rng, place_workcell.goal[:2] + np.array([offset, 0]))
    base_from_part[2, 3] += 0.05
    environment.reset(np.array([0]), base_from_part[None])
    assert not environment.succeeded()[0]
    for _ in range(20):
        environment.step(place_workcell.home[None])
    assert environment.succeeded()[0] == succeeds
    assert environment.part_clearance[0] == pytest.approx(0.003 * succeeds, abs=5e-4)


def test_the_part_never_starts_in_the_tray(place_workcell, rng):
    centres = np.array([place_workcell.place_part(rng)[:2, 3] for _ in range(100)])
    half_tray = (place_workcell.part.diameter + 0.05) / 2
    assert np.abs(centres - place_workcell.goal[:2]).max(axis=1).min() > half_tray + 0.015


def test_a_tray_out_of_reach_is_refused(cube):
    with pytest.raises(UserError, match="cannot reach the goal of place"):
        lay_out_workcell(WorkcellConfig(), replace(Place(), tray_position=(1.5, 0)), cube)
