"""Takes the views for hand-eye calibration: the arm poses itself, or is moved by hand."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from perception.console import Progress, say
from perception.deploy.session import Session
from perception.geometry.camera import NO_DISTORTION, Camera
from perception.geometry.poses import transform
from perception.rig.board import tilt
from perception.rig.board_views import save_view
from perception.rig.handeye import MIN_VIEWS, BoardView, Linkage, Solution, solve

CAMERA_DELAY = 0.25
"""Seconds, of the slowest camera that is allowed for."""
_STILL, _NEW = 0.01, 0.15  # Radians.
_TIMID, _BOLD = 0.22, 0.7  # Radians from the first pose: until the camera's place is roughly known, and after that.
_CANDIDATES = 400
_MAX_TILT, _OFF_CENTRE = np.radians(50), 0.36  # The second is a share of the image.
_HEADROOM = 0.03  # Metres.
_ROAM = 0.8  # Of the tool's distance from the base at first: how far it strays from there.
_IDLE_SECONDS = 60


class Poser:
    def __init__(self, session: Session, linkage: Linkage, camera: Camera, folder: Path) -> None:
        self._session, self._linkage, self._camera, self._folder = session, linkage, camera, folder
        self.views: list[BoardView] = []

    def _take(self) -> bool:
        """Keeps a view if the board shows, and the arm was still."""
        session, linkage, before = self._session, self._linkage, self._session.positions()
        frame, readings = session.fresh_frame(CAMERA_DELAY), session.positions()
        corners = linkage.board.find(frame.rgb)
        if corners is None or np.abs((readings - before) / linkage.units).max() > _STILL:
            return False
        self.views.append(BoardView(readings, corners, frame.lens(self._camera)))
        save_view(self._folder, frame.rgb, dict(zip(linkage.joint_names, readings.tolist(), strict=True)))
        return True

    def _novelty(self, joints: np.ndarray, others: list[np.ndarray]) -> np.ndarray:
        """(N,) radians from each of `joints` (N, J) to the nearest other."""
        gaps = (joints[:, None] - np.reshape(others, (-1, joints.shape[1]))) / self._linkage.units
        return np.linalg.norm(gaps, axis=2).min(axis=1, initial=np.inf)

    def by_hand(self, count: int) -> None:
        session, last = self._session, self._session.driver.now()
        say("Move the arm by hand, and hold it still in each new pose. Turn every joint. Ctrl-C ends early.")
        while len(self.views) < count and session.driver.now() - last < _IDLE_SECONDS:
            session.tick(period=0.1)
            if self._novelty(session.positions()[None], [it.readings for it in self.views])[0] > _NEW and self._take():
                say(f"View {len(self.views)} of {count}.\a")
                last = session.driver.now()

    def _shows_board(self, rough: Solution, joints: np.ndarray, table: float) -> np.ndarray:
        """(N,) bool: whether the board would face the camera from within its image, and be clear of the table."""
        board, camera, shows = self._linkage.board, replace(self._camera, distortion=NO_DISTORTION), []
        size = camera.width, camera.height
        for pose in rough.camera_from_board(joints):
            middle, corners = transform(pose, board.middle), transform(pose, board.outline)
            inside = middle[2] > 0 and np.abs(camera.project(middle) / size - 0.5).max() < _OFF_CENTRE
            clear = self._linkage.carries_camera or transform(rough.mount_from_camera, corners)[:, 2].min() > table
            shows.append(inside and clear and np.linalg.norm(tilt(pose, board)) < _MAX_TILT)
        return np.array(shows, bool)

    def by_itself(self, count: int, first: np.ndarray, table: float, rng: np.random.Generator) -> None:
        """Each pose is the farthest from those before it that is safe and should show the board."""
        session, linkage, tool, tried = self._session, self._linkage, self._session.tool, [first]
        assert tool
        moving, place = np.arange(len(first)) < len(linkage.chain.axes), tool.pose(first[None])[0, :3, 3]
        rough: Solution | None = None
        self._take()
        with Progress("Taking views of the board", count) as progress:
            while len(self.views) < count and len(tried) < MIN_VIEWS + 2 * len(self.views):
                if len(self.views) >= MIN_VIEWS and (rough is None or len(tried) % 4 == 0):
                    rough = solve(self.views, linkage)
                swings = rng.uniform(-1, 1, (_CANDIDATES, len(first))) * rng.uniform(0.3, 1, (_CANDIDATES, 1))
                joints = session.guard.within_range(
                    first + swings * (_BOLD if rough else _TIMID) * linkage.units * moving
                )
                places = tool.pose(joints)[:, :3, 3]
                lowest = (place[2] + table) / 2 if rough else place[2] - _HEADROOM
                near = np.linalg.norm(places - place, axis=1) < _ROAM * np.linalg.norm(place)
                joints = joints[near & (places[:, 2] > lowest)]
                joints = (
                    joints[self._shows_board(rough, joints, table + _HEADROOM)] if rough and len(joints) else joints
                )
                ranked = joints[np.argsort(-self._novelty(joints, tried))]
                tried.append(next((it for it in ranked if session.path_is_clear(tried[-1], it)), first))
                session.glide(tried[-1], keeps_grip=True)
                if tried[-1] is not first:
                    self._take()
                progress.update(len(self.views))
