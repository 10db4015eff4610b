"""Loads robot files, and counts how often the scripted expert reaches for and lifts a part with each."""

import argparse
from pathlib import Path

import numpy as np
import trimesh

from perception.errors import UserError
from perception.formats.meshes import diameter_of, read_mesh
from perception.geometry.part import Mesh, Part
from perception.robot.config import WorkcellConfig
from perception.robot.envs.layout import lay_out_workcell
from perception.robot.envs.preflight import expert_rollout
from perception.robot.tasks import Task, get_task_class


def cube() -> Mesh:
    box = trimesh.creation.box([0.03] * 3)
    return Mesh(Part(np.array(box.vertices), np.array(box.faces), diameter_of(box.vertices)))


def describe_trial(robot: Path | None, task: Task, mesh: Mesh, tries: int) -> str:
    try:
        workcell = lay_out_workcell(WorkcellConfig(robot=robot), task, mesh)
    except UserError as error:
        return str(error)
    *_, finished = expert_rollout(workcell, task, tries, np.random.default_rng(1))
    arm = workcell.arm
    details = f"{arm.num_arm_joints} joints"
    if arm.jaws is not None:
        details += f" and {arm.joint_names[-1]}, {arm.jaws.gaps[0] * 1000:.0f} to {arm.jaws.gaps[-1] * 1000:.0f} mm"
    return f"{finished.succeeded().mean():.0%} ({details})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("robots", type=Path, nargs="*", help="their files (default: the built-in arm)")
    parser.add_argument("--tasks", nargs="+", default=["reach", "lift"])
    parser.add_argument("--mesh", type=Path, help="the part (default: a 3 cm cube)")
    parser.add_argument("--tries", type=int, default=100)
    options = parser.parse_args()
    mesh = read_mesh(options.mesh) if options.mesh else cube()
    for robot in options.robots or [None]:
        results = [
            describe_trial(robot, get_task_class(name)(actions="integrated"), mesh, options.tries)
            for name in options.tasks
        ]
        print(f"| {robot or 'built-in'} | {' | '.join(results)} |", flush=True)


if __name__ == "__main__":
    main()
