"""Fits an SO-101's servos to its LeRobot episodes, and compares the fit with the shipped defaults on the last fifth."""

import argparse
from pathlib import Path

import numpy as np
from commands import sim2real

from perception.formats.lerobot.joints import ArmChoice
from perception.formats.robots import read_robot
from perception.robot.model.servo_file import ServoSettings, read_servos
from perception.robot.model.servo_presets import SERVO_PRESETS
from perception.robot.sim.dynamics import Ranges
from perception.robot.sysid.contacts import find_stops
from perception.robot.sysid.episodes import read_free_joints, split_episodes
from perception.robot.sysid.plant import Recording


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("robot", type=Path)
    parser.add_argument("--arm", default="left")
    parser.add_argument("--out", type=Path, default=Path("runs/so101"), help="a fit that is there is used again")
    options = parser.parse_args()
    if not (options.out / "robot.xml").is_file():
        sim2real("identify", options.dataset, "--robot", options.robot, "--arm", options.arm, "--out", options.out)

    logs, plant = read_free_joints(options.dataset, options.robot, ArmChoice(options.arm))
    training, held_out = split_episodes(logs)
    plant.limit_by(find_stops(training))
    recording = Recording(plant, held_out)
    ideal_errors = np.vstack([log.command - log.position for log in held_out])
    ideal = np.sqrt(np.square(ideal_errors).mean())
    print(f"An ideal servo is off by {np.degrees(ideal):.2f} degrees, over {len(ideal_errors):,} frames.")

    def report(name: str, settings: ServoSettings) -> None:
        settings = settings | {"free_damping": settings["damping"]}
        errors = recording.errors(recording.replay({key: values[None] for key, values in settings.items()}))
        error = np.sqrt(np.square(errors).mean())
        print(f"{name}: {np.degrees(error):.2f} degrees, {error / ideal:.2f} of the ideal servo's.")

    report(
        "The fit, without offsets", read_servos(read_robot(options.out / "robot.xml", whole=True)[1], plant.joints)[0]
    )
    ones = np.ones(len(plant.joints))
    for name, preset in SERVO_PRESETS.items():
        for delay in np.linspace(*Ranges().action_delay, 3):
            settings = {key: value * ones for key, value in (preset | {"delay": delay}).items()}
            report(f"{name}, {1000 * delay:.0f} ms late", plant.stated_settings | settings)


if __name__ == "__main__":
    main()
