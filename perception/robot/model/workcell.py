"""The workcell: the arm, the table, the region in which the part may lie, and the camera that watches it."""

import itertools
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from perception.formats.configs import build, to_stored
from perception.formats.model_metadata import StoredWorkcell
from perception.formats.workcell_labels import WorkcellCamera
from perception.geometry.camera import Camera
from perception.geometry.chain import Chain
from perception.geometry.part import Mesh, Part
from perception.geometry.poses import invert, transform
from perception.robot.config import WorkcellConfig
from perception.robot.model.arm import Arm
from perception.robot.model.convex import corners, hull_volume
from perception.robot.model.gripper import Jaws
from perception.robot.model.mounts import default_target, mount_pose
from perception.robot.model.objects import WorkcellObject
from perception.scene.assets import Body, make_body
from perception.scene.config import PartRanges
from perception.scene.layout import lying_pose

DEFAULT_CAMERA = Camera(width=480, height=360, fx=452.0, fy=451.0, cx=243.5, cy=176.0)

_MIN_JAW_CLEARANCE = 0.006  # Metres by which the jaws must be able to open wider than the part.
_DEFAULT_DENSITY = 400.0  # In kg/m^3, that of a light 3D print.
# Kilograms. MuJoCo's contacts are the softer the lighter a body is, so jaws would sink into less and shoot it out.
_MIN_SIMULATED_MASS = 0.01
_OFF_IMAGE_POINT = (1e3, 0, 1)  # In the camera's frame. It replaces points behind the camera, which do not project.
_POSITION_TRIES = 100
_IMU_SIZE = 6  # Three accelerations and three angular velocities.
_ROOM_FOR_TOOL = 0.02  # Metres between the part and an object, at the start of an episode.


def narrowest_widths(body: Body) -> np.ndarray:
    """The part's least horizontal width (R,) in each of its R resting poses, in metres."""
    angles = np.radians(np.arange(0, 180, 2))
    directions = np.stack([np.cos(angles), np.sin(angles), np.zeros_like(angles)])
    projections = body.hull_vertices @ body.resting_rotations.mT @ directions
    return np.ptp(projections, axis=1).min(axis=1)


def fits_between(jaws: Jaws, widths: np.ndarray) -> np.ndarray:
    """Whether (R,) the jaws open wide enough to grasp each of `widths` (R,), which are in metres."""
    return widths <= jaws.gaps[-1] - _MIN_JAW_CLEARANCE


@dataclass(frozen=True, eq=False)
class Workcell:
    """A complete layout, as `envs.layout.lay_out_workcell` makes it. Lengths are in metres."""

    config: WorkcellConfig
    arm: Arm
    mesh: Mesh
    """The part."""
    camera: Camera
    mount_from_camera: np.ndarray
    """(4, 4). The mount is the base for a fixed camera, and otherwise the link that carries the camera."""
    region: np.ndarray
    """(2, 2) the low and the high corner of the rectangle in which the part's centre lies, as x and y of the base."""
    home: np.ndarray
    """(J,) the joint positions around which episodes start."""
    pieces: list[np.ndarray]
    """The vertices (C, 3) of each convex piece of the part, from its centre. Empty if the task does not touch it."""
    goal: np.ndarray | None = None
    """(3,) where the task is to bring the part's centre, if it has such a goal."""
    objects: tuple[WorkcellObject, ...] = ()
    """What the task adds, such as a tray."""

    @classmethod
    def from_stored(cls, values: StoredWorkcell, mesh: Mesh, source: str) -> Self:
        """`source` names the file in messages."""
        return cls(
            config=build(WorkcellConfig, values["config"], source),
            arm=Arm.from_stored(values["arm"]),
            mesh=mesh,
            camera=build(Camera, values["camera"], source),
            mount_from_camera=np.array(values["mount_from_camera"]),
            region=np.array(values["region"]),
            home=np.array(values["home"]),
            pieces=[np.array(piece) for piece in values["pieces"]],
            goal=np.array(values["goal"]) if "goal" in values else None,
            objects=tuple(WorkcellObject.from_stored(stored) for stored in values.get("objects", [])),
        )

    def to_stored(self) -> StoredWorkcell:
        """Everything but the part's mesh, which files store separately."""
        stored: StoredWorkcell = {
            "config": to_stored(self.config),
            "arm": self.arm.to_stored(),
            "camera": to_stored(self.camera),
            "mount_from_camera": self.mount_from_camera.tolist(),
            "region": self.region.tolist(),
            "home": self.home.tolist(),
            "pieces": [piece.tolist() for piece in self.pieces],
        }
        if self.goal is not None:
            stored["goal"] = self.goal.tolist()
        if self.objects:
            stored["objects"] = [added.to_stored() for added in self.objects]
        return stored

    @property
    def part(self) -> Part:
        return self.mesh.part

    @property
    def simulates_part(self) -> bool:
        """Whether the part is a free body with contacts. Otherwise it is only a pose, which nothing can disturb."""
        return len(self.pieces) > 0

    @property
    def sensor_sizes(self) -> dict[str, int]:
        """The number of values from each of the policy's sensors besides joints and cameras, by its input's name."""
        sensors = self.config.sensors
        sizes = {
            "imu": _IMU_SIZE if self.config.imu else 0,
            "loads": len(self.home) if sensors.loads else 0,
            "ranges": sensors.scanner.beams if sensors.scanner else 0,
        }
        return {name: size for name, size in sizes.items() if size}

    @property
    def table_height(self) -> float:
        """The table's height in the base frame."""
        return self.config.table_height

    @property
    def known_table(self) -> float | None:
        """The table's height if pose estimates are projected onto it, and otherwise None."""
        return self.table_height if self.config.uses_table else None

    @cached_property
    def hull_points(self) -> np.ndarray:
        """Vectors (C, 3) from the part's centre to a few dozen vertices of its convex hull, in the part's axes."""
        return corners(self.part.vertices - self.part.centre)

    @cached_property
    def part_mass(self) -> float:
        """In kilograms, as it is simulated."""
        mass = self.config.part_mass or _DEFAULT_DENSITY * sum(hull_volume(piece) for piece in self.pieces)
        return max(mass, _MIN_SIMULATED_MASS)

    @property
    def base_from_objects(self) -> np.ndarray:
        """(K, 4, 4) where the objects start, without their position errors."""
        return np.array([added.base_from_object for added in self.objects]).reshape(-1, 4, 4)

    def sample_object_poses(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """`base_from_objects` (count, K, 4, 4) of new episodes. Without objects, no random number is drawn."""
        poses = np.tile(self.base_from_objects, (count, 1, 1, 1))
        for index, added in enumerate(self.objects):
            poses[:, index, :2, 3] += added.position_error * rng.uniform(-1, 1, (count, 2))
        return poses

    @cached_property
    def camera_chain(self) -> Chain | None:
        """The kinematic chain to the link that carries the camera, or None for a fixed camera."""
        return self.arm.chain_to(self.config.mount.link)

    def base_from_mount(self, joints: np.ndarray) -> np.ndarray:
        """The poses (N, 4, 4) of the camera's mount at the joint positions (N, J)."""
        if self.camera_chain is None:
            return np.tile(np.eye(4), (len(joints), 1, 1))
        return self.camera_chain.pose(joints)

    def base_from_camera(self, joints: np.ndarray) -> np.ndarray:
        """The camera's pose (4, 4) at the joint positions (J,)."""
        return self.base_from_mount(joints[None])[0] @ self.mount_from_camera

    @cached_property
    def cameras(self) -> list[WorkcellCamera]:
        """All the cameras: that of `mount`, and then those of `more_mounts`."""
        cameras = [WorkcellCamera(self.camera, self.config.mount.link, self.mount_from_camera)]
        target = default_target(self.config, self.part, self.region.mean(axis=0))
        for index, mount in enumerate(self.config.more_mounts):
            mount_from_camera = mount_pose(mount, target, f"more_mounts.{index}")
            cameras.append(WorkcellCamera(mount.camera or self.camera, mount.link, mount_from_camera))
        return cameras

    @cached_property
    def _mount_chains(self) -> list[Chain | None]:
        return [self.arm.chain_to(camera.link) for camera in self.cameras]

    def base_from_cameras(self, joints: np.ndarray, camera_index: int) -> np.ndarray:
        """The poses (N, 4, 4) of one of `cameras` at the joint positions (N, J)."""
        chain = self._mount_chains[camera_index]
        mount_from_camera = self.cameras[camera_index].mount_from_camera
        if chain is None:
            return np.tile(mount_from_camera, (len(joints), 1, 1))
        return chain.pose(joints) @ mount_from_camera

    @cached_property
    def body(self) -> Body:
        """The part with its resting poses. If there is a gripper, only those in which it can be grasped are kept."""
        body = make_body(self.mesh)
        if self.arm.jaws is None:
            return body
        fits = fits_between(self.arm.jaws, narrowest_widths(body))
        probabilities = body.resting_probs[fits]
        return replace(
            body, resting_rotations=body.resting_rotations[fits], resting_probs=probabilities / probabilities.sum()
        )

    def is_in_view(self, positions: np.ndarray) -> np.ndarray:
        """Whether (N,) a part that lies at each of `positions` (N, 2) is in the camera's image, at the home pose."""
        height = self.table_height + self.part.diameter / 4
        return self.sees(np.column_stack([positions, np.full(len(positions), height)]))

    def sees(self, points: np.ndarray) -> np.ndarray:
        """Whether (N,) each of `points` (N, 3) is in the camera's image, at the home pose."""
        points_in_camera = transform(invert(self.base_from_camera(self.home)), points)
        is_in_front = points_in_camera[:, 2:] > 0
        pixels = self.camera.project(np.where(is_in_front, points_in_camera, _OFF_IMAGE_POINT))
        is_inside = (pixels >= 0) & (pixels <= (self.camera.width, self.camera.height))
        return is_inside[:, 0] & is_inside[:, 1]

    @cached_property
    def _may_hide_the_part(self) -> bool:
        """Whether a fixed camera misses a corner of the region."""
        corners = np.array(list(itertools.product(*self.region.T)))
        return self.camera_chain is None and not self.is_in_view(corners).all()

    def can_start_at(self, positions: np.ndarray) -> np.ndarray:
        """Whether (N,) a part at each of `positions` (N, 2) is clear of the objects, and seen by a fixed camera."""
        is_allowed = self.is_in_view(positions) if self._may_hide_the_part else np.ones(len(positions), bool)
        for added in self.objects:
            is_allowed &= added.gaps_to(positions) > self.part.diameter / 2 + _ROOM_FOR_TOOL
        return is_allowed

    def _sample_position(self, rng: np.random.Generator) -> np.ndarray:
        """A point (2,) of the region, and if possible one at which the part can start."""
        for _ in range(_POSITION_TRIES):
            position = rng.uniform(low=self.region[0], high=self.region[1], size=2)
            if self.can_start_at(position[None])[0]:
                break
        return position

    def place_part(self, rng: np.random.Generator, position: np.ndarray | None = None) -> np.ndarray:
        """A random `base_from_part` (4, 4) on the table, centred at `position` (2,) or in view in the region."""
        if position is None:
            position = self._sample_position(rng)
        # A simulated part would topple if it stood upright without being stable that way.
        upright_prob = 0.0 if self.simulates_part else 0.5
        ranges = PartRanges(upright=upright_prob, resting=1 - upright_prob, any=0.0, tilt_deg=(0.0, 0.0))
        base_from_part = lying_pose(self.body, ranges, position, rng)
        base_from_part[2, 3] += self.table_height
        return base_from_part
