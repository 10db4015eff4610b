"""A planar range scanner's true readings, by casting its beams at the table and at convex hulls.

In array shapes, N is the number of environments and R the number of beams.
"""

import numpy as np
from scipy.spatial import ConvexHull

from perception.robot.config import ScannerConfig
from perception.robot.envs.environment import Environment
from perception.robot.model.mounts import default_target, mount_pose
from perception.robot.model.workcell import Workcell

_MIN_HULL_POINTS = 4


def hull_planes(points: np.ndarray) -> np.ndarray:
    """(F, 4) outward normals and offsets. Joggling allows for flat shapes."""
    return ConvexHull(points, qhull_options="QJ").equations


def ranges_to_hull(planes: np.ndarray, hull_from_scanner: np.ndarray, beams: np.ndarray) -> np.ndarray:
    """(N, R) where unit beams (R, 3) from poses (N, 4, 4) enter a hull, or inf if they miss or start inside."""
    heights = (hull_from_scanner[:, :3, 3] @ planes[:, :3].T + planes[:, 3])[:, None]
    slopes = beams @ hull_from_scanner[:, :3, :3].mT @ planes[:, :3].T
    crossings = -heights / np.where(slopes == 0, 1e-12, slopes)
    entries = np.where(slopes < 0, crossings, -np.inf).max(axis=2)
    exits = np.where(slopes >= 0, crossings, np.inf).min(axis=2)
    return np.where((entries > 0) & (entries <= exits), entries, np.inf)


class Scanner:
    """It sees the table, the part and the task's objects. A fixed one also sees the arm's moving links."""

    def __init__(self, workcell: Workcell, config: ScannerConfig) -> None:
        target = default_target(workcell.config, workcell.part, workcell.region.mean(axis=0))
        self._mount_from_scanner = mount_pose(config, target, "sensors.scanner")
        self._chain = workcell.arm.chain_to(config.link)
        self._max_range = config.max_range
        angles = np.radians(config.span_deg) * ((np.arange(config.beams) + 0.5) / config.beams - 0.5)
        self._beams = np.stack([np.sin(angles), np.zeros_like(angles), np.cos(angles)], axis=1)

        self._part_planes = [hull_planes(piece) for piece in workcell.pieces or [workcell.hull_points]]
        self._object_planes = [[hull_planes(piece) for piece in added.pieces] for added in workcell.objects]
        links = [] if config.link else workcell.arm.link_hulls.points
        self._link_planes = {
            link: hull_planes(points) for link, points in enumerate(links) if len(points) >= _MIN_HULL_POINTS
        }

    def ranges(self, environment: Environment) -> np.ndarray:
        """(N, R) metres from left to right, and inf where nothing is in range."""
        joints = environment.joints
        base_from_mount = np.eye(4) if self._chain is None else self._chain.pose(joints)
        base_from_scanner = np.broadcast_to(base_from_mount @ self._mount_from_scanner, (len(joints), 4, 4))
        table = np.array([[0, 0, 1, -environment.workcell.table_height]])
        candidates = [ranges_to_hull(table, base_from_scanner, self._beams)]

        # Seen from a part that is larger than its mesh, all distances are that much smaller.
        scales = environment.part_scales[:, None]
        part_from_scanner = np.linalg.inv(environment.base_from_part) @ base_from_scanner
        part_from_scanner[:, :3, 3] = (part_from_scanner[:, :3, 3] - environment.workcell.part.centre) / scales
        candidates += [scales * ranges_to_hull(planes, part_from_scanner, self._beams) for planes in self._part_planes]

        for index, pieces in enumerate(self._object_planes):
            object_from_scanner = np.linalg.inv(environment.base_from_objects[:, index]) @ base_from_scanner
            candidates += [ranges_to_hull(planes, object_from_scanner, self._beams) for planes in pieces]
        _, *link_motions = environment.workcell.arm.chain.cumulative_motions(joints)
        for link, planes in self._link_planes.items():
            candidates.append(
                ranges_to_hull(planes, np.linalg.inv(link_motions[link]) @ base_from_scanner, self._beams)
            )

        nearest = np.min(candidates, axis=0)
        return np.where(nearest <= self._max_range, nearest, np.inf)
