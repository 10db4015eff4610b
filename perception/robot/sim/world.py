"""The MuJoCo model of a workcell, and the randomization of its masses, sizes and friction."""

import math

import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

from perception.robot.model.convex import hull_volume
from perception.robot.model.objects import WorkcellObject
from perception.robot.model.servo_file import read_residuals, write_servos
from perception.robot.model.skeleton import add_hull, placement
from perception.robot.model.workcell import Workcell
from perception.robot.sim.dynamics import PARAMETERS, Dynamics

_LINK_FIELDS = ("body_mass", "body_inertia", "body_ipos")
_PART_FIELDS = ("geom_dataid", "geom_pos", "geom_quat", "geom_friction")

# A compiled mesh cannot be scaled, so the model holds a copy of the part's meshes at each of these scales.
_PART_SCALES = np.linspace(*PARAMETERS["part_size"].widest, num=17)

_MAX_TIMESTEP = 0.01  # Seconds.
_MAX_CONTACT_TIMESTEP = 0.005  # Seconds, where the part or an object is simulated.
_MIN_TIMESTEP = 5e-4  # Seconds.

# Contacts with the part are stiff, because a servo squeezes hard and parts are light.
_CONTACT_SOLREF = (0.01, 1)
_CONTACT_SOLIMP = (0.99, 0.999, 0.001, 0.5, 2)

# A contact takes its friction from the geom with the higher priority. The table's is 0.
_PART_PRIORITY = 1
_PAD_PRIORITY = 2


def random_directions(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Unit vectors (*shape, 3), uniform on the sphere."""
    vectors = rng.normal(size=(*shape, 3))
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def _count_substeps(workcell: Workcell, control_hz: float) -> int:
    """The physics steps in a control step. Each is at most 1 / (the natural frequency of the stiffest servo) long."""
    arm = workcell.arm
    inertias = arm.model.dof_M0[arm.model.jnt_dofadr[arm.joint_ids]]
    servo_timestep = np.sqrt(inertias / arm.servos["kp"]).min()
    max_timestep = _MAX_CONTACT_TIMESTEP if workcell.simulates_part or workcell.objects else _MAX_TIMESTEP
    timestep = max(min(max_timestep, servo_timestep), _MIN_TIMESTEP)
    return math.ceil(1 / control_hz / timestep - 1e-9)


def _add_part(spec: mujoco.MjSpec, workcell: Workcell) -> None:
    """Adds the part as the last body. That body has the axes of the mesh, and its origin at the part's centre."""
    body = spec.worldbody.add_body(name="the part", simple=False)
    body.add_freejoint(align=False)
    volumes = np.array([hull_volume(piece) for piece in workcell.pieces])
    mass_fractions = volumes / volumes.sum()
    for index, piece in enumerate(workcell.pieces):
        geom = add_hull(
            spec,
            body,
            f"piece{index}",
            piece,
            mass=workcell.part_mass * mass_fractions[index],
            priority=_PART_PRIORITY,
            solref=_CONTACT_SOLREF,
            solimp=_CONTACT_SOLIMP,
        )
        geom.friction[0] = workcell.config.friction / 2
        for scale_index, scale in enumerate(_PART_SCALES):
            scaled_mesh = spec.add_mesh(name=f"piece{index}size{scale_index}")
            scaled_mesh.uservert = (piece * scale).ravel()


def _add_object(spec: mujoco.MjSpec, added: WorkcellObject, friction: float) -> None:
    """A fixed object is a mocap body, so that each environment can have it in a place of its own."""
    body = spec.worldbody.add_body(
        name=f"the {added.name}", mocap=added.mass is None, **placement(added.base_from_object)
    )
    if added.mass is not None:
        body.add_freejoint(align=False)
    volumes = np.array([hull_volume(piece) for piece in added.pieces])
    for index, piece in enumerate(added.pieces):
        geom = add_hull(spec, body, f"{added.name} piece{index}", piece, solref=_CONTACT_SOLREF, solimp=_CONTACT_SOLIMP)
        geom.friction[0] = friction
        if added.mass is None:
            geom.contype = 0  # As the table has it.
        else:
            geom.mass = added.mass * volumes[index] / volumes.sum()
            geom.priority = _PART_PRIORITY


def _configure_grasp_contacts(spec: mujoco.MjSpec, friction: float) -> None:
    for geom in spec.geoms:
        if geom.name.startswith("pad"):
            geom.priority = _PAD_PRIORITY
            geom.friction[0] = friction
            geom.solref = _CONTACT_SOLREF
            geom.solimp = _CONTACT_SOLIMP
    # With the default friction cone, a held part slowly slides out of the jaws.
    spec.option.cone = mujoco.mjtCone.mjCONE_ELLIPTIC
    spec.option.impratio = 10
    # The midphase's bounding boxes would not follow the part's randomized size.
    spec.option.disableflags |= mujoco.mjtDisableBit.mjDSBL_MIDPHASE


def _compile_model(workcell: Workcell, timestep: float) -> mujoco.MjModel:
    """The arm and the table, with the objects, the part and the IMU if the workcell has them."""
    arm = workcell.arm
    spec = mujoco.MjSpec.from_string(arm.xml)
    spec.option.timestep = timestep
    # The servos are written again because the length of their delay buffers depends on the timestep.
    write_servos(spec, arm.joint_names, arm.servos, read_residuals(arm.model, arm.joint_names))
    spec.worldbody.add_geom(
        type=mujoco.mjtGeom.mjGEOM_PLANE, pos=(0, 0, workcell.table_height), size=(0, 0, 1), contype=0, conaffinity=1
    )
    for added in workcell.objects:
        _add_object(spec, added, workcell.config.friction / 2)
    if workcell.simulates_part:
        _add_part(spec, workcell)
        _configure_grasp_contacts(spec, workcell.config.friction)
    if workcell.config.imu:
        for sensor_type in (mujoco.mjtSensor.mjSENS_ACCELEROMETER, mujoco.mjtSensor.mjSENS_GYRO):
            spec.add_sensor(type=sensor_type, objtype=mujoco.mjtObj.mjOBJ_SITE, objname="tool")
    return spec.compile()


class World:
    """A workcell's compiled model, with the nominal values from which each environment's own are derived."""

    def __init__(self, workcell: Workcell, control_hz: float) -> None:
        self.substeps = _count_substeps(workcell, control_hz)
        """The number of physics steps in a control step."""
        model = _compile_model(workcell, timestep=1 / control_hz / self.substeps)
        self.model = model
        self.randomized_fields = _LINK_FIELDS + _PART_FIELDS if workcell.simulates_part else _LINK_FIELDS
        """The fields of `mjModel` that `randomize` writes, so that each environment needs its own copy of them."""
        self.hand_body = int(model.site("tool").bodyid[0])
        """The id of the body that carries the tool."""
        self._link_bodies = model.jnt_bodyid[model.actuator_trnid[:, 0]]
        moving_mass = model.body_subtreemass[self._link_bodies[0]]
        self.arm_weight = float(moving_mass * np.linalg.norm(model.opt.gravity))
        """The weight of the moving links, in newtons."""

        self._object_bodies = [model.body(f"the {added.name}") for added in workcell.objects]
        part_body = workcell.arm.model.nbody + len(workcell.objects)
        self._part_geoms = np.flatnonzero(model.geom_bodyid == part_body)
        # (pieces, scales). The scaled copies of a piece's mesh directly follow it in the model.
        self._scaled_mesh_ids = model.geom_dataid[self._part_geoms, None] + 1 + np.arange(len(_PART_SCALES))

        # Bounding volumes are shared by all environments, so they must hold the largest part.
        model.geom_rbound[self._part_geoms] *= _PART_SCALES[-1]
        model.geom_aabb[self._part_geoms] = model.geom_rbound[self._part_geoms, None] * (0, 0, 0, 1, 1, 1)
        # Randomization moves these frames, so MuJoCo must not take them to coincide with their bodies' frames.
        model.geom_sameframe[self._part_geoms] = mujoco.mjtSameFrame.mjSAMEFRAME_NONE
        model.body_sameframe[1:] = mujoco.mjtSameFrame.mjSAMEFRAME_NONE

    def write_object_positions(self, data: dict[str, np.ndarray], env_ids: np.ndarray, positions: np.ndarray) -> None:
        """Moves the objects of newly reset environments `env_ids` (n,) to `positions` (n, K, 3) in `Physics.data`."""
        for index, body in enumerate(self._object_bodies):
            if body.mocapid[0] >= 0:
                data["mocap_pos"][env_ids, body.mocapid[0]] = positions[:, index]
            else:
                address = self.model.jnt_qposadr[body.jntadr[0]]
                data["qpos"][env_ids, address : address + 3] = positions[:, index]

    def read_free_objects(self, data: dict[str, np.ndarray], base_from_objects: np.ndarray) -> None:
        """Updates the poses of the free objects in `base_from_objects` (N, K, 4, 4), from `Physics.data`."""
        for index, body in enumerate(self._object_bodies):
            if body.mocapid[0] < 0:
                address = self.model.jnt_qposadr[body.jntadr[0]]
                position, quaternion = np.split(data["qpos"][:, address : address + 7], [3], axis=1)
                base_from_objects[:, index, :3, :3] = Rotation.from_quat(quaternion, scalar_first=True).as_matrix()
                base_from_objects[:, index, :3, 3] = position

    def randomize(
        self, fields: dict[str, np.ndarray], env_ids: np.ndarray, dynamics: Dynamics, rng: np.random.Generator
    ) -> np.ndarray:
        """Writes the `dynamics` of the environments `env_ids` (n,) into `fields`, which is `Physics.model`.

        Returns the scale (n,) that the part has in each of them.
        """
        self._randomize_links(fields, env_ids, dynamics, rng)
        if len(self._part_geoms) == 0:
            return np.ones(len(env_ids))
        return self._randomize_part(fields, env_ids, dynamics)

    def _randomize_links(
        self, fields: dict[str, np.ndarray], env_ids: np.ndarray, dynamics: Dynamics, rng: np.random.Generator
    ) -> None:
        model = self.model
        links = self._link_bodies
        rows = env_ids[:, None]
        inertia_scales = dynamics["link_mass"] * dynamics["link_inertia"]
        centre_offsets = random_directions(inertia_scales.shape, rng) * dynamics["link_centre"][..., None]
        fields["body_mass"][rows, links] = model.body_mass[links] * dynamics["link_mass"]
        fields["body_inertia"][rows, links] = model.body_inertia[links] * inertia_scales[..., None]
        fields["body_ipos"][rows, links] = model.body_ipos[links] + centre_offsets

    def _randomize_part(self, fields: dict[str, np.ndarray], env_ids: np.ndarray, dynamics: Dynamics) -> np.ndarray:
        """Returns the part's scales (n,), which are the sampled sizes rounded to those that the model holds."""
        model = self.model
        rows = env_ids[:, None]
        scale_indices = np.abs(dynamics["part_size"] - _PART_SCALES).argmin(axis=1)
        scales = _PART_SCALES[scale_indices, None]

        mesh_ids = self._scaled_mesh_ids[:, scale_indices].T
        fields["geom_dataid"][rows, self._part_geoms] = mesh_ids
        fields["geom_pos"][rows, self._part_geoms] = model.mesh_pos[mesh_ids]
        fields["geom_quat"][rows, self._part_geoms] = model.mesh_quat[mesh_ids]

        mass_scales = dynamics["part_mass"]
        fields["body_mass"][env_ids, -1:] = model.body_mass[-1] * mass_scales
        fields["body_inertia"][env_ids, -1] = model.body_inertia[-1] * mass_scales * scales**2
        fields["body_ipos"][env_ids, -1] = model.body_ipos[-1] * scales
        fields["geom_friction"][env_ids, :, 0] = model.geom_friction[:, 0] * dynamics["contact_friction"]
        return scales[:, 0]
