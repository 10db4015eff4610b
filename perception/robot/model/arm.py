"""A fixed-base arm with a position servo at each joint. It is stored with a policy, so that it needs no other file."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import mujoco
import numpy as np

from perception.formats.model_metadata import StoredArm
from perception.formats.models import decode_mesh, encode_mesh
from perception.geometry.chain import Chain
from perception.geometry.part import Mesh
from perception.robot.model.gripper import Jaws
from perception.robot.model.servo_file import Settings, joint_units, read_servos
from perception.robot.model.skeleton import chain_to, from_quaternion, posed

_TILT_WEIGHT = 0.03  # Metres of position that a radian of tilt is worth.
_STARTS = 4


@dataclass(frozen=True, eq=False)
class Arm:
    xml: str
    """MJCF. Its actuators are the servos, from the base outwards and with the gripper's last. It has a site `tool`."""
    links: dict[int, Mesh]
    """What a camera sees of each body."""
    jaws: Jaws | None = None

    @classmethod
    def from_stored(cls, values: StoredArm) -> Self:
        stored: Any = values["jaws"]
        jaws = stored and Jaws(
            np.array(stored["positions"]), np.array(stored["gaps"]), np.array(stored["qpos"]), stored["length"]
        )
        return cls(values["xml"], {int(body): decode_mesh(text) for body, text in values["links"].items()}, jaws)

    def to_stored(self) -> StoredArm:
        jaws: Any = self.jaws and {key: np.asarray(value).tolist() for key, value in vars(self.jaws).items()}
        return {"xml": self.xml, "links": {str(at): encode_mesh(it) for at, it in self.links.items()}, "jaws": jaws}

    @cached_property
    def model(self) -> Any:
        return mujoco.MjModel.from_xml_string(self.xml)

    @cached_property
    def joint_names(self) -> list[str]:
        return [self.model.joint(joint).name for joint in self.model.actuator_trnid[:, 0]]

    @cached_property
    def limits(self) -> np.ndarray:
        """(J, 2) radians or metres. A joint that turns freely is kept within half a turn."""
        joints = self.model.actuator_trnid[:, 0]
        return np.where(self.model.jnt_limited[joints, None], self.model.jnt_range[joints], (-np.pi, np.pi))

    @cached_property
    def units(self) -> np.ndarray:
        """(J,) what counts as a radian of each joint."""
        return joint_units(self.model, self.joint_names)

    @cached_property
    def servos(self) -> Settings:
        return read_servos(self.model, self.joint_names)[0]

    @cached_property
    def chain(self) -> Chain:
        """To the tool, whose z axis is the way that it points. It leaves out the gripper's joint."""
        site = self.model.site("tool")
        return chain_to(self.model, site.bodyid[0], from_quaternion(site.pos, site.quat))

    def chain_to(self, link: str | None) -> Chain | None:
        return chain_to(self.model, self.model.body(link).id, np.eye(4)) if link else None

    @cached_property
    def reach(self) -> float:
        """About how far from the base's axis the tool can get, metres."""
        joints = np.random.default_rng(0).uniform(self.limits[:, 0], self.limits[:, 1], (4000, len(self.limits)))
        return float(np.linalg.norm(self.chain.pose(joints)[:, :2, 3], axis=1).max())

    def qpos(self, joints: np.ndarray) -> np.ndarray:
        """(N, nq) for the driven joints (N, J)."""
        qpos = np.tile(self.model.qpos0, (len(joints), 1))
        if self.jaws:
            qpos[:] = np.stack([self.jaws.along(joints[:, -1], column) for column in self.jaws.qpos.T], axis=1)
        qpos[:, self.model.jnt_qposadr[self.model.actuator_trnid[:, 0]]] = joints
        return qpos

    def link_poses(self, qpos: np.ndarray) -> np.ndarray:
        """`base_from_link` (L, 4, 4)."""
        return posed(self.model, qpos)[list(self.links)]

    def solve(self, point: np.ndarray, downwards: bool) -> tuple[np.ndarray, float, float]:
        """Joints (J,) that bring the tool to `point` (3,), by how many metres it misses, and its tilt in radians."""
        from scipy.optimize import least_squares

        middle, half = self.limits.mean(axis=1), np.ptp(self.limits, axis=1) / 2

        def misses(joints: np.ndarray) -> np.ndarray:
            pose = self.chain.pose(joints[None])[0]
            tilt = (pose[:3, 2] - (0, 0, -1)) * _TILT_WEIGHT * downwards
            return np.concatenate([pose[:3, 3] - point, tilt, 1e-3 * (joints - middle) / half])

        starts = middle + half * np.random.default_rng(0).uniform(-0.6, 0.6, (_STARTS, len(half)))
        best = min(
            (least_squares(misses, it, bounds=self.limits.T, max_nfev=40) for it in starts), key=lambda it: it.cost
        )
        pose = self.chain.pose(best.x[None])[0]
        return best.x, float(np.linalg.norm(pose[:3, 3] - point)), float(np.arccos(np.clip(-pose[2, 2], -1, 1)))
