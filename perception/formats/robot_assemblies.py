"""A robot YAML file: an arm's file with its xacro arguments, and a gripper's file that is attached to its flange."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from perception.errors import UserError, require
from perception.formats.configs import build, read_yaml

if TYPE_CHECKING:
    from mujoco import MjsBody, MjSpec, MjsSite

ASSEMBLY_SUFFIXES = (".yaml", ".yml")

Argument = bool | int | float | str

_GRIPPER_PREFIX = "gripper/"
# In the order of preference. In ROS, `tool0` has z pointing out of the flange, and `flange` often has x.
_FLANGE_NAMES = ("attach", "tool0$", "(^|_)eef$", "link8$", "flange")


@dataclass(frozen=True)
class Assembly:
    """Paths count from the YAML file's folder."""

    arm: Path
    """An MJCF, URDF or xacro file."""
    arguments: dict[str, Argument] = field(default_factory=dict)
    """The xacro arguments of `arm`."""
    gripper: Path | None = None
    """An MJCF, URDF or xacro file, whose origin is put on the flange."""
    gripper_arguments: dict[str, Argument] = field(default_factory=dict)
    flange: str | None = None
    """The arm's site or link that carries the gripper. By default it is recognized by its name."""
    xyz: tuple[float, float, float] = (0.0, 0.0, 0.0)
    """The gripper's origin in the flange's frame, in metres, as for an adapter plate."""
    rpy: tuple[float, float, float] = (0.0, 0.0, 0.0)
    """Its roll, pitch and yaw there, in radians, as in a URDF."""
    packages: tuple[Path, ...] = ()
    """ROS packages, or folders of them, that do not lie beside the files' own."""


def read_assembly(path: Path) -> Assembly:
    """The result's paths count from the working directory."""
    values = read_yaml(path)
    require("arm" in values, f"{path} has no key `arm`. Give an MJCF, URDF or xacro file, or YAML that names one.")
    assembly = build(Assembly, values, str(path))

    def located(name: Path) -> Path:
        location = path.parent / name.expanduser()
        require(location.exists(), f"{path} names {name}, and {location} does not exist. Paths count from its folder.")
        return location

    return replace(
        assembly,
        arm=located(assembly.arm),
        gripper=located(assembly.gripper) if assembly.gripper else None,
        packages=tuple(located(folder).resolve() for folder in assembly.packages),
    )


def attach_gripper(arm: "MjSpec", gripper: "MjSpec", assembly: Assembly) -> None:
    """Adds `gripper` to `arm`. Its joints keep their names, which drivers know them by, and the rest get a prefix."""
    import mujoco
    from scipy.spatial.transform import Rotation

    flange = _find_flange(arm, assembly)
    if isinstance(flange, mujoco.MjsSite):
        frame = flange.parent.add_frame(pos=flange.pos, quat=flange.quat)
        frame.alt = flange.alt
        if flange.frame:
            frame.set_frame(flange.frame)
    else:
        frame = flange.add_frame()
    rotation = Rotation.from_euler("xyz", assembly.rpy)
    mount = frame.add_frame(pos=assembly.xyz, quat=rotation.as_quat(scalar_first=True))

    shared_names = {joint.name for joint in arm.joints} & {joint.name for joint in gripper.joints} - {""}
    require(
        not shared_names,
        f"{assembly.arm} and {assembly.gripper} both have the joint {min(shared_names, default='')}. If the arm has a "
        "gripper already, use its file without one.",
    )
    for joint in list(gripper.joints):
        if joint.type == mujoco.mjtJoint.mjJNT_FREE:
            gripper.delete(joint)
    gripper.option = arm.option  # MuJoCo warns of options that differ.
    arm.attach(gripper, prefix=_GRIPPER_PREFIX, frame=mount)
    _restore_joint_names(arm)


def _find_flange(arm: "MjSpec", assembly: Assembly) -> "MjsSite | MjsBody":
    frames = {element.name: element for element in (*arm.bodies[1:], *arm.sites) if element.name}
    choices = f"Choose `flange` among {', '.join(frames)}."
    if assembly.flange:
        require(assembly.flange in frames, f"{assembly.arm} has no site or link {assembly.flange}. {choices}")
        return frames[assembly.flange]
    for pattern in _FLANGE_NAMES:
        matches = [name for name in frames if re.search(pattern, name, re.IGNORECASE)]
        if matches:
            return frames[matches[-1]]
    raise UserError(f"No site or link of {assembly.arm} is named like a flange. {choices}")


def _restore_joint_names(spec: "MjSpec") -> None:
    """Takes the gripper's prefix off its joints, and off all references to them."""
    import mujoco

    # A tendon's references cannot be edited, so the tendon is made again.
    for tendon in list(spec.tendons):
        name = tendon.name
        wraps = list(tendon.path)
        if name.startswith(_GRIPPER_PREFIX) and wraps[0].type == mujoco.mjtWrap.mjWRAP_JOINT:
            tendon.name = ""
            replacement = spec.add_tendon(name=name)
            for wrap in wraps:
                replacement.wrap_joint(wrap.target.name.removeprefix(_GRIPPER_PREFIX), wrap.coef)
            spec.delete(tendon)
    for joint in spec.joints:
        joint.name = joint.name.removeprefix(_GRIPPER_PREFIX)
    for equality in spec.equalities:
        if equality.type == mujoco.mjtEq.mjEQ_JOINT:
            equality.name1 = equality.name1.removeprefix(_GRIPPER_PREFIX)
            equality.name2 = equality.name2.removeprefix(_GRIPPER_PREFIX)
    for actuator in spec.actuators:
        if actuator.trntype == mujoco.mjtTrn.mjTRN_JOINT:
            actuator.target = actuator.target.removeprefix(_GRIPPER_PREFIX)
    for sensor in spec.sensors:
        if sensor.objtype == mujoco.mjtObj.mjOBJ_JOINT:
            sensor.objname = sensor.objname.removeprefix(_GRIPPER_PREFIX)
