"""Trains a pixel policy to reach, with only unlabelled photos of a real table, and tests it on the held-back photos.

A simulated arm that is large enough for the table is drawn over each test photo. It resumes when stopped.
"""

import argparse
import json
from pathlib import Path

from perception.cli import main as sim2real

SETTINGS = {
    "counts": {"frames": 3000, "steps": 500, "photos": 24, "policy_iterations": 200, "episodes": 50},
    "fit.data.batch_size": 16,
    "fit.model.network.max_stride": 8,
    "policy.distil.iterations": 150,
    "policy.pixels": {"noise_episodes": 32, "imitation_iterations": 10},
}

# The built-in arm's joints, with links that reach 1.7 m from a shoulder above the table. It faces the base's -x.
_ARM = """<mujoco model="long arm">
  <compiler angle="radian"/>
  <default>
    <joint axis="0 1 0" damping="6" armature="0.12"/>
    <geom type="capsule" rgba="0.35 0.45 0.6 1" density="100"/>
    <position kp="1200" kv="50" inheritrange="1" forcerange="-200 200"/>
  </default>
  <worldbody>
    <geom type="cylinder" pos="0 0 0.2" size="0.08 0.2" rgba="0.2 0.2 0.22 1"/>
    <body pos="0 0 0.4" euler="0 0 3.14159265" gravcomp="1">
      <joint name="pan" axis="0 0 1" range="-1.6 1.6"/>
      <geom type="cylinder" pos="0 0 0.1" size="0.06 0.1"/>
      <body pos="0 0 0.2" gravcomp="1">
        <joint name="shoulder" range="-0.9 1.5"/>
        <geom fromto="0 0 0 0 0 0.75" size="0.045"/>
        <body pos="0 0 0.75" gravcomp="1">
          <joint name="elbow" range="0.1 2.8"/>
          <geom fromto="0 0 0 0 0 0.72" size="0.035"/>
          <body pos="0 0 0.72" gravcomp="1">
            <joint name="wrist" range="-0.5 1.9"/>
            <geom fromto="0 0 0 0 0 0.2" size="0.022" rgba="0.2 0.2 0.22 1"/>
            <site name="tool" pos="0 0 0.222"/>
          </body>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <position joint="pan"/>
    <position joint="shoulder"/>
    <position joint="elbow"/>
    <position joint="wrist"/>
  </actuator>
  <keyframe>
    <key name="home" qpos="0 -0.1 2.1 0.9"/>
  </keyframe>
</mujoco>
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to `sim2real run`.")
    parser.add_argument("data", type=Path, help="the table's folder, as docs/benchmarks.md describes it")
    parser.add_argument("--out", type=Path, default=Path("runs/real_pixels"))
    options, other_arguments = parser.parse_known_args()
    data = options.data
    run = options.out / "run"
    arm = options.out / "arm.xml"
    arm.parent.mkdir(parents=True, exist_ok=True)
    arm.write_text(_ARM)

    inputs = [
        f"--mesh={data / 'models/obj_000001.ply'}",
        f"--real={data / 'unlabelled'}",
        f"--camera={data / 'camera.json'}",
        f"--workcell={data / 'workcell.yaml'}",
        f"--robot={arm}",
    ]
    settings = [f"--set={key}={json.dumps(value)}" for key, value in SETTINGS.items()]
    sim2real(["run", "--observation=pixels", "--task=reach", *inputs, *settings, f"--out={run}", *other_arguments])

    test = data / "test/000001"
    result = options.out / "replay.json"
    sim2real(["report", str(run), f"--scene={test}"])
    sim2real(
        ["evaluate", str(run / "policy.onnx"), str(test), f"--json={result}", f"--overlay={options.out / 'replay'}"]
    )
    print_row(json.loads(result.read_text()), json.loads((run / "metrics.json").read_text()))


def print_row(replay: dict, metrics: dict) -> None:
    low, high = replay["interval_95"]
    row = {
        "Photos": replay["photos"],
        "Success, %": f"{replay['success_percent']:.0f} ({low:.0f} to {high:.0f})",
        "Median distance, cm": f"{replay['median_distance_m'] * 100:.1f}",
        "Photos shuffled, %": f"{replay['with_photos_shuffled']['success_percent']:.0f}",
        "Encoder's mean error, cm": f"{metrics['labelled_frames']['mean_position_error_m'] * 100:.1f}",
        "Held-out simulated camera, %": f"{metrics['policy']['success_percent']:.0f}",
        "Minutes": f"{sum(metrics['seconds'].values()) / 60:.0f}",
    }
    for cells in (row, ["---"] * len(row), row.values()):
        print(f"| {' | '.join(map(str, cells))} |")


if __name__ == "__main__":
    main()
