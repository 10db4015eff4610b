"""The MuJoCo model of a cell, and each episode's masses, sizes and friction in it."""

from typing import Any

import mujoco
import numpy as np

from perception.robot.model.convex import volume
from perception.robot.model.servo_file import read_residuals, write_servos
from perception.robot.model.skeleton import add_hull
from perception.robot.model.workcell import Workcell
from perception.robot.sim.dynamics import PARAMETERS, Dynamics

_LINK_FIELDS = ("body_mass", "body_inertia", "body_ipos")
_PART_FIELDS = ("geom_dataid", "geom_pos", "geom_quat", "geom_friction")
_SIZES = np.linspace(*PARAMETERS["part_size"].widest, 17)  # A mesh cannot be scaled, so there is one of each size.
_FREE_STEP, _CONTACT_STEP = 0.01, 0.005  # The longest, in seconds.
_FIRM = {"solref": (0.01, 1), "solimp": (0.99, 0.999, 0.001, 0.5, 2)}  # A servo squeezes hard, and parts are light.


def random_directions(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """(*shape, 3) unit vectors."""
    vectors = rng.normal(size=(*shape, 3))
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def _substeps(workcell: Workcell, control_hz: float) -> int:
    """Enough that the stiffest servo turns by at most a radian of its ringing in each."""
    model = workcell.arm.model
    inertia = model.dof_M0[model.jnt_dofadr[model.actuator_trnid[:, 0]]]
    longest = min(_CONTACT_STEP if workcell.pieces else _FREE_STEP, np.sqrt(inertia / workcell.arm.servos["kp"]).min())
    return int(np.ceil(1 / control_hz / max(longest, 5e-4) - 1e-9))


def _add_part(spec: Any, workcell: Workcell) -> None:
    """Its frame is the mesh's, moved to the part's centre."""
    body, volumes = spec.worldbody.add_body(name="the part", simple=False), np.array([*map(volume, workcell.pieces)])
    body.add_freejoint(align=False)
    for number, (piece, share) in enumerate(zip(workcell.pieces, volumes / volumes.sum(), strict=True)):
        geom = add_hull(spec, body, f"piece{number}", piece, mass=workcell.part_mass * share, priority=1, **_FIRM)
        geom.friction[0] = workcell.config.friction / 2
        for at, size in enumerate(_SIZES):
            spec.add_mesh(name=f"piece{number}size{at}").uservert = (piece * size).ravel()
    for pad in (geom for geom in spec.geoms if geom.name.startswith("pad")):
        pad.priority, pad.friction[0], pad.solref, pad.solimp = 2, workcell.config.friction, *_FIRM.values()
    spec.option.cone, spec.option.impratio = mujoco.mjtCone.mjCONE_ELLIPTIC, 10  # Or a held part slowly slides out.
    spec.option.disableflags |= mujoco.mjtDisableBit.mjDSBL_MIDPHASE  # Its boxes would not follow the part's size.


class World:
    def __init__(self, workcell: Workcell, control_hz: float) -> None:
        arm, spec = workcell.arm, mujoco.MjSpec.from_string(workcell.arm.xml)
        self.substeps = _substeps(workcell, control_hz)
        spec.option.timestep = 1 / control_hz / self.substeps
        write_servos(spec, arm.joint_names, arm.servos, read_residuals(arm.model, arm.joint_names))
        table = {"type": mujoco.mjtGeom.mjGEOM_PLANE, "size": (0, 0, 1), "contype": 0, "conaffinity": 1}
        spec.worldbody.add_geom(pos=(0, 0, workcell.table), **table)
        if workcell.pieces:
            _add_part(spec, workcell)
        for kind in (mujoco.mjtSensor.mjSENS_ACCELEROMETER, mujoco.mjtSensor.mjSENS_GYRO) * workcell.config.imu:
            spec.add_sensor(type=kind, objtype=mujoco.mjtObj.mjOBJ_SITE, objname="tool")
        self.model = model = spec.compile()
        self.fields = _LINK_FIELDS + _PART_FIELDS * bool(workcell.pieces)
        self._links = model.jnt_bodyid[model.actuator_trnid[:, 0]]
        self.hand = int(model.site("tool").bodyid[0])
        self.weight = float(model.body_subtreemass[self._links[0]] * np.linalg.norm(model.opt.gravity))
        """Of the moving links, newtons."""
        self._pieces = np.flatnonzero(model.geom_bodyid == arm.model.nbody)
        self._meshes = model.geom_dataid[self._pieces, None] + 1 + np.arange(len(_SIZES))
        model.geom_rbound[self._pieces] *= _SIZES[-1]
        model.geom_aabb[self._pieces] = model.geom_rbound[self._pieces, None] * (0, 0, 0, 1, 1, 1)
        model.geom_sameframe[self._pieces] = model.body_sameframe[1:] = mujoco.mjtSameFrame.mjSAMEFRAME_NONE

    def vary(
        self, own: dict[str, np.ndarray], which: np.ndarray, dynamics: Dynamics, rng: np.random.Generator
    ) -> np.ndarray:
        """Writes the `fields` of the simulations `which` (n,). Returns the part's size in each (n,), as a factor."""
        model, links, rows = self.model, self._links, which[:, None]
        own["body_mass"][rows, links] = model.body_mass[links] * dynamics["link_mass"]
        inertia = dynamics["link_mass"] * dynamics["link_inertia"]
        own["body_inertia"][rows, links] = model.body_inertia[links] * inertia[..., None]
        shifts = random_directions(inertia.shape, rng) * dynamics["link_centre"][..., None]
        own["body_ipos"][rows, links] = model.body_ipos[links] + shifts
        if not len(self._pieces):
            return np.ones(len(which))
        nearest = np.abs(dynamics["part_size"] - _SIZES).argmin(axis=1)
        meshes, sizes, mass = self._meshes[:, nearest].T, _SIZES[nearest, None], dynamics["part_mass"]
        for name, values in (("dataid", meshes), ("pos", model.mesh_pos[meshes]), ("quat", model.mesh_quat[meshes])):
            own[f"geom_{name}"][rows, self._pieces] = values
        own["body_mass"][which, -1:] = model.body_mass[-1] * mass
        own["body_inertia"][which, -1] = model.body_inertia[-1] * mass * sizes**2
        own["body_ipos"][which, -1] = model.body_ipos[-1] * sizes
        own["geom_friction"][which, :, 0] = model.geom_friction[:, 0] * dynamics["contact_friction"]
        return sizes[:, 0]
