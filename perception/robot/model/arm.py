"""A fixed-base arm with a position servo at each joint. It is stored with a policy, which then needs no robot file.

In array shapes, J is the number of driven joints. They are ordered from the base outwards, with the gripper's last.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Self

import mujoco
import numpy as np

from perception.formats.model_metadata import StoredArm
from perception.formats.models import decode_mesh, encode_mesh
from perception.geometry.chain import Chain
from perception.geometry.link_hulls import LinkHulls
from perception.geometry.part import Mesh
from perception.geometry.poses import transform
from perception.robot.model.convex import outermost
from perception.robot.model.gripper import Jaws
from perception.robot.model.servo_file import ServoSettings, joint_units, read_servos
from perception.robot.model.skeleton import body_poses, chain_to, joints_to, pose_from_quaternion

if TYPE_CHECKING:
    from scipy.optimize import OptimizeResult

_REACH_SAMPLES = 4000  # Random poses from which the arm's reach is estimated.

_IK_ROUNDS = 8
_IK_STARTS = 4  # Random starting poses of the inverse kinematics, in each round.
_IK_START_SPREAD = 0.6  # As a fraction of the way from the middle of a joint's range to its limits.
_IK_MAX_EVALUATIONS = 40  # For each start.
_IK_TILT_WEIGHT = 0.03  # Metres of position error that count as much as one radian of tilt.
_IK_CENTRING_WEIGHT = 1e-3  # Metres of position error that count as much as a joint at its limit.
_MAX_POSITION_ERROR = 0.005  # Metres from a point, at which the tool still counts as reaching it.
_MAX_TILT = np.radians(25)  # From straight down, at which the tool still counts as pointing down.


class IKSolution(NamedTuple):
    joints: np.ndarray
    """(J,) in radians or metres."""
    position_error: float
    """Metres between the tool and the requested point."""
    tilt: float
    """Radians between the tool's z axis and straight down."""

    def reaches(self, downwards: bool) -> bool:
        """Whether the tool is near enough to the point, and if `downwards` also points down nearly enough."""
        return self.position_error <= _MAX_POSITION_ERROR and not (downwards and self.tilt > _MAX_TILT)


@dataclass(frozen=True, eq=False)
class Arm:
    xml: str
    """The MJCF. It has one actuator for each driven joint, in their order, and a site named `tool`."""
    links: dict[int, Mesh]
    """The visual mesh of each body, by the body's id."""
    jaws: Jaws | None = None
    """None if the arm was loaded for a task that does not use the gripper."""

    @classmethod
    def from_stored(cls, values: StoredArm) -> Self:
        links = {int(body): decode_mesh(encoded) for body, encoded in values["links"].items()}
        jaws = None if values["jaws"] is None else Jaws.from_stored(values["jaws"])
        return cls(values["xml"], links, jaws)

    def to_stored(self) -> StoredArm:
        return {
            "xml": self.xml,
            "links": {str(body): encode_mesh(mesh) for body, mesh in self.links.items()},
            "jaws": None if self.jaws is None else self.jaws.to_stored(),
        }

    @cached_property
    def model(self) -> mujoco.MjModel:
        return mujoco.MjModel.from_xml_string(self.xml)

    @property
    def joint_ids(self) -> np.ndarray:
        """The ids (J,) of the driven joints in `model`."""
        return self.model.actuator_trnid[:, 0]

    @cached_property
    def joint_names(self) -> list[str]:
        return [self.model.joint(joint).name for joint in self.joint_ids]

    @property
    def num_arm_joints(self) -> int:
        """The number of joints that move the tool, which is all the driven joints but the gripper's."""
        return len(self.chain.axes)

    @cached_property
    def limits(self) -> np.ndarray:
        """The low and high limits (J, 2), in radians or metres. A continuous joint is limited to -pi and pi."""
        is_limited = self.model.jnt_limited[self.joint_ids, None]
        return np.where(is_limited, self.model.jnt_range[self.joint_ids], (-np.pi, np.pi))

    def clip_to_limits(self, joints: np.ndarray) -> np.ndarray:
        """The nearest positions to `joints` (..., J) that are within the limits."""
        return joints.clip(self.limits[:, 0], self.limits[:, 1])

    @cached_property
    def units(self) -> np.ndarray:
        """Factors (J,) that convert a setting in radians to each joint's own unit. See `joint_units`."""
        return joint_units(self.model, self.joint_names)

    @cached_property
    def servos(self) -> ServoSettings:
        """The nominal servo settings, (J,) each."""
        settings, _ = read_servos(self.model, self.joint_names)
        return settings

    @cached_property
    def chain(self) -> Chain:
        """The kinematic chain from the base to the tool, which points along its z axis. It has no gripper joint."""
        site = self.model.site("tool")
        body_from_tool = pose_from_quaternion(site.pos, site.quat)
        return chain_to(self.model, site.bodyid[0], body_from_tool)

    def chain_to(self, link: str | None) -> Chain | None:
        """The kinematic chain from the base to the body named `link`, or None if no link is given."""
        if not link:
            return None
        return chain_to(self.model, self.model.body(link).id, np.eye(4))

    @cached_property
    def reach(self) -> float:
        """Roughly the greatest horizontal distance from the base to the tool, in metres."""
        low, high = self.limits.T
        joints = np.random.default_rng(0).uniform(low, high, (_REACH_SAMPLES, len(self.limits)))
        tool_xy = self.chain.pose(joints)[:, :2, 3]
        return float(np.linalg.norm(tool_xy, axis=1).max())

    def qpos(self, joints: np.ndarray) -> np.ndarray:
        """The whole model's `qpos` (N, nq) for the driven joints (N, J), with the joints that follow the gripper's."""
        qpos = np.tile(self.model.qpos0, (len(joints), 1))
        if self.jaws is not None:
            qpos[:] = self.jaws.qpos_at(joints[:, -1])
        qpos[:, self.model.jnt_qposadr[self.joint_ids]] = joints
        return qpos

    def link_poses(self, qpos: np.ndarray) -> np.ndarray:
        """`base_from_link` (L, 4, 4) for each of `links`, at the model's `qpos` (nq,)."""
        return body_poses(self.model, qpos)[list(self.links)]

    @cached_property
    def link_hulls(self) -> LinkHulls:
        """The last link's hull holds the fingers both closed and wide open."""
        chain_joints = set(self.joint_ids[: self.num_arm_joints].tolist())
        points: list[list[np.ndarray]] = [[] for _ in chain_joints]
        zero_poses = np.zeros((2, len(self.joint_ids)))
        if self.jaws is not None:
            zero_poses[:, -1] = self.jaws.positions[[0, -1]]
        for qpos in self.qpos(zero_poses):
            for (body, mesh), base_from_link in zip(self.links.items(), self.link_poses(qpos), strict=True):
                num_joints = len(chain_joints.intersection(joints_to(self.model, body)))
                if num_joints:
                    points[num_joints - 1].append(transform(base_from_link, mesh.part.vertices))
        names = [f"the link after {name}" for name in self.joint_names[: self.num_arm_joints]]
        ends = LinkHulls.from_chain(self.chain).points
        hulls = [outermost(np.vstack(shapes)) if shapes else end for shapes, end in zip(points, ends, strict=True)]
        return LinkHulls(self.chain, names, hulls)

    def solve(self, point: np.ndarray, downwards: bool) -> IKSolution:
        """Inverse kinematics: brings the tool as near as it can to `point` (3,), pointing down if `downwards`."""
        return next(self.solutions(point, downwards))

    def solutions(
        self, point: np.ndarray, downwards: bool, centring: float = _IK_CENTRING_WEIGHT
    ) -> Iterator[IKSolution]:
        """Yields the results of several rounds of random starts, such as elbow up and elbow down. The best are first.

        The first round has joints anywhere in their ranges. Later ones stay within half a turn of the middle.
        `centring` is the position error, in metres, that counts as much as a joint at its limit.
        """
        middle = self.limits.mean(axis=1)
        spread = _IK_START_SPREAD * np.ptp(self.limits, axis=1) / 2
        rng = np.random.default_rng(0)
        for _ in range(_IK_ROUNDS):
            starts = middle + spread * rng.uniform(-1, 1, (_IK_STARTS, len(middle)))
            results = [self._minimize_error(start, point, downwards, centring) for start in starts]
            for result in sorted(results, key=lambda result: result.cost):
                yield self._as_solution(result.x, point)
            spread = np.minimum(spread, np.pi)

    def solve_from(self, start: np.ndarray, point: np.ndarray, downwards: bool) -> IKSolution:
        """As `solve`, for the solution that the arm comes to from the joint positions `start` (J,)."""
        result = self._minimize_error(self.clip_to_limits(start), point, downwards, _IK_CENTRING_WEIGHT)
        return self._as_solution(result.x, point)

    def _minimize_error(
        self, start: np.ndarray, point: np.ndarray, downwards: bool, centring: float
    ) -> "OptimizeResult":
        from scipy.optimize import least_squares

        middle = self.limits.mean(axis=1)
        half_range = np.ptp(self.limits, axis=1) / 2
        tilt_weight = _IK_TILT_WEIGHT if downwards else 0.0

        def residuals(joints: np.ndarray) -> np.ndarray:
            base_from_tool = self.chain.pose(joints[None])[0]
            position = base_from_tool[:3, 3] - point
            tilt = (base_from_tool[:3, 2] - (0, 0, -1)) * tilt_weight
            return np.concatenate([position, tilt, centring * (joints - middle) / half_range])

        return least_squares(residuals, start, bounds=self.limits.T, max_nfev=_IK_MAX_EVALUATIONS)

    def _as_solution(self, joints: np.ndarray, point: np.ndarray) -> IKSolution:
        # A hinge with a range of several turns takes the turn nearest to its middle.
        turns = np.round((joints - self.limits.mean(axis=1)) / (2 * np.pi)) * (self.units == 1)
        joints = joints - 2 * np.pi * turns
        base_from_tool = self.chain.pose(joints[None])[0]
        position_error = np.linalg.norm(base_from_tool[:3, 3] - point)
        tilt = np.arccos(np.clip(-base_from_tool[2, 2], -1, 1))
        return IKSolution(joints, float(position_error), float(tilt))
