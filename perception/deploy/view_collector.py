"""Takes the views for hand-eye calibration, while the arm poses itself or the operator moves it."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from perception.console import Progress, say
from perception.deploy.session import Session
from perception.geometry.camera import NO_DISTORTION, Camera
from perception.geometry.poses import transform
from perception.rig.board import board_tilt
from perception.rig.board_views import save_view
from perception.rig.handeye import BoardView, HandEyeSetup, HandEyeSolution, solve_hand_eye
from perception.rig.handeye_quality import MIN_VIEWS

MAX_CAMERA_DELAY = 0.25
"""Seconds. Each view waits this long, so that even a slow camera shows the arm at rest."""
_MAX_MOTION_AT_REST = 0.01  # Radians.

# When the operator moves the arm.
_MIN_POSE_DISTANCE = 0.15  # Radians from every earlier view.
_POLLING_PERIOD = 0.1  # Seconds.
_IDLE_TIMEOUT = 60  # Seconds without a new view.

# When the arm poses itself.
_NARROW_RANGE = 0.22  # Radians from the first pose, until the camera's pose is roughly known.
_WIDE_RANGE = 0.7  # The same, after that.
_NUM_CANDIDATES = 400
_POSES_BETWEEN_SOLVES = 4
_MAX_BOARD_TILT = np.radians(50)
_MAX_OFF_CENTRE = 0.36  # Of the image's size, between its centre and the board's.
_CLEARANCE = 0.03  # Metres.
_MAX_TOOL_TRAVEL = 0.8  # From the tool's first position, as a fraction of that position's distance from the base.


class ViewCollector:
    """Saves views of the board, each with its joint readings, to `folder`."""

    def __init__(self, session: Session, setup: HandEyeSetup, camera: Camera, folder: Path) -> None:
        self._session = session
        self._setup = setup
        self._camera = camera
        self._folder = folder
        self._views: list[BoardView] = []

    def collect_by_hand(self, count: int) -> None:
        """Takes a view in each new pose in which the operator holds the arm still."""
        session = self._session
        last_view_time = session.driver.now()
        say("Move the arm by hand, and hold it still in each new pose. Turn every joint. Ctrl-C ends early.")
        while len(self._views) < count and session.driver.now() - last_view_time < _IDLE_TIMEOUT:
            session.step(period=_POLLING_PERIOD)
            earlier_poses = [view.readings for view in self._views]
            (distance,) = self._distance_to_nearest(session.read_positions()[None], earlier_poses)
            if distance > _MIN_POSE_DISTANCE and self._take_view():
                say(f"View {len(self._views)} of {count}.\a")
                last_view_time = session.driver.now()

    def collect_automatically(
        self, count: int, first_pose: np.ndarray, table_height: float, rng: np.random.Generator
    ) -> None:
        """Moves the arm through joint poses around `first_pose` (J,), at which it must already be.

        Each pose is the farthest from the earlier ones among those that are safe and should show the board. It gives
        up early if too many poses fail to show it.
        """
        visited = [first_pose]
        rough_solution: HandEyeSolution | None = None
        self._take_view()
        with Progress("Taking views of the board", count) as progress:
            while len(self._views) < count and len(visited) < MIN_VIEWS + 2 * len(self._views):
                is_solve_due = rough_solution is None or len(visited) % _POSES_BETWEEN_SOLVES == 0
                if len(self._views) >= MIN_VIEWS and is_solve_due:
                    rough_solution = solve_hand_eye(self._views, self._setup)

                candidates = self._sample_poses(first_pose, rough_solution, table_height, rng)
                pose = self._choose_pose(candidates, visited)
                visited.append(first_pose if pose is None else pose)
                self._session.move_to(visited[-1], keep_grip=True)
                if pose is not None:
                    self._take_view()
                progress.update(len(self._views))

    def _take_view(self) -> bool:
        """Saves a view if the board shows and the arm stayed still, and returns whether it did."""
        readings_before = self._session.read_positions()
        frame = self._session.wait_for_frame(MAX_CAMERA_DELAY)
        readings = self._session.read_positions()
        corners = self._setup.board.detect(frame.rgb)
        motion = np.abs((readings - readings_before) / self._setup.units).max()
        if corners is None or motion > _MAX_MOTION_AT_REST:
            return False
        self._views.append(BoardView(readings, corners, frame.scaled_intrinsics(self._camera)))
        save_view(self._folder, frame.rgb, dict(zip(self._setup.joint_names, readings.tolist(), strict=True)))
        return True

    def _distance_to_nearest(self, poses: np.ndarray, others: list[np.ndarray]) -> np.ndarray:
        """Returns the radians (N,) from each of the joint poses (N, J) to the nearest other, or inf without others."""
        differences = (poses[:, None] - np.reshape(others, (-1, poses.shape[1]))) / self._setup.units
        return np.linalg.norm(differences, axis=2).min(axis=1, initial=np.inf)

    def _sample_poses(
        self,
        first_pose: np.ndarray,
        rough_solution: HandEyeSolution | None,
        table_height: float,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Returns random joint poses (N, J) that keep the tool near its first position and above the table."""
        tool = self._session.tool
        assert tool
        first_position = tool.pose(first_pose[None])[0, :3, 3]
        if rough_solution is None:
            joint_range = _NARROW_RANGE
            min_height = first_position[2] - _CLEARANCE
        else:
            joint_range = _WIDE_RANGE
            min_height = (first_position[2] + table_height) / 2

        directions = rng.uniform(-1, 1, (_NUM_CANDIDATES, len(first_pose)))
        magnitudes = rng.uniform(0.3, 1, (_NUM_CANDIDATES, 1))
        is_in_chain = np.arange(len(first_pose)) < self._setup.num_chain_joints
        deviations = directions * magnitudes * joint_range * self._setup.units * is_in_chain
        poses = self._session.safety.within_range(first_pose + deviations)

        positions = tool.pose(poses)[:, :3, 3]
        travel = np.linalg.norm(positions - first_position, axis=1)
        is_near = travel < _MAX_TOOL_TRAVEL * np.linalg.norm(first_position)
        poses = poses[is_near & (positions[:, 2] > min_height)]
        if rough_solution is not None and len(poses):
            poses = poses[self._shows_board(rough_solution, poses, table_height + _CLEARANCE)]
        return poses

    def _shows_board(self, solution: HandEyeSolution, poses: np.ndarray, min_height: float) -> np.ndarray:
        """Returns a (N,) mask of the joint poses (N, J) in which the board should face the camera within its image.

        A board in the hand must also be above `min_height`, in metres in the base frame.
        """
        board = self._setup.board
        pinhole = replace(self._camera, distortion=NO_DISTORTION)
        image_size = (pinhole.width, pinhole.height)
        mask = []
        for camera_from_board in solution.camera_from_board(poses):
            centre = transform(camera_from_board, board.centre)
            is_in_image = centre[2] > 0 and np.abs(pinhole.project(centre) / image_size - 0.5).max() < _MAX_OFF_CENTRE
            faces_camera = np.linalg.norm(board_tilt(camera_from_board, board)) < _MAX_BOARD_TILT
            corners_in_mount = transform(solution.mount_from_camera, transform(camera_from_board, board.outline))
            clears_table = self._setup.eye_in_hand or corners_in_mount[:, 2].min() > min_height
            mask.append(is_in_image and faces_camera and clears_table)
        return np.array(mask, bool)

    def _choose_pose(self, candidates: np.ndarray, visited: list[np.ndarray]) -> np.ndarray | None:
        """Returns the candidate (J,) farthest from the visited poses to which the path is clear, if there is one."""
        farthest_first = np.argsort(-self._distance_to_nearest(candidates, visited))
        for pose in candidates[farthest_first]:
            if self._session.path_is_clear(visited[-1], pose):
                return pose
        return None
