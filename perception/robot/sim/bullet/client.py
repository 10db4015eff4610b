"""A connection to PyBullet, without the lines that its native code prints."""

import itertools
import weakref
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from xml.etree import ElementTree

import numpy as np
from scipy.spatial.transform import Rotation

from perception.console import silenced_native_output
from perception.errors import UserError
from perception.geometry.poses import rigid

with silenced_native_output():
    try:
        import pybullet
    except ImportError as error:
        raise UserError(
            "PyBullet is missing. Install it with `pip install 'sim2real-perception[pybullet]'`."
        ) from error

__all__ = ["Client", "as_pose", "pybullet"]


def as_pose(position: Any, quaternion: Any) -> np.ndarray:
    """A pose (4, 4) from a position (3,) and a quaternion (4,) in PyBullet's order: x, y, z, w."""
    return rigid(Rotation.from_quat(quaternion).as_matrix(), np.array(position))


class Client:
    """One simulation with no window. It has PyBullet's functions as methods."""

    def __init__(self) -> None:
        self._id = pybullet.connect(pybullet.DIRECT)
        self._temporary = TemporaryDirectory(prefix="sim2real-pybullet-")
        self.folder = Path(self._temporary.name)
        """For URDFs and their meshes, which PyBullet reads only from files."""
        self._file_numbers = itertools.count()
        weakref.finalize(self, _close, self._id, self._temporary)

    def __getattr__(self, name: str) -> Any:
        return partial(getattr(pybullet, name), physicsClientId=self._id)

    def load(self, urdf: ElementTree.Element, is_fixed: bool) -> int:
        """Adds a body with the inertias that `urdf` states, and none of PyBullet's air drag. Returns its id."""
        path = self.folder / f"body{next(self._file_numbers)}.urdf"  # PyBullet remembers a file by its name.
        ElementTree.indent(urdf)  # PyBullet breaks long lines as it reads them.
        ElementTree.ElementTree(urdf).write(path)
        with silenced_native_output():
            body = self.loadURDF(str(path), useFixedBase=is_fixed, flags=pybullet.URDF_USE_INERTIA_FROM_FILE)
        path.unlink()
        self.changeDynamics(body, -1, linearDamping=0, angularDamping=0)
        return body

    def joint_indices(self, body: int) -> dict[str, int]:
        """The index of each joint by its name, which is also the index of its child link."""
        return {self.getJointInfo(body, index)[1].decode(): index for index in range(self.getNumJoints(body))}

    def link_pose(self, body: int, link: int) -> np.ndarray:
        """`base_from_link` (4, 4), of the link's frame in its URDF."""
        state = self.getLinkState(body, link, computeForwardKinematics=True)
        return as_pose(state[4], state[5])

    def inertial_pose(self, body: int, link: int) -> np.ndarray:
        """`base_from_inertial` (4, 4). Constraints are placed in this frame, at the link's centre of mass."""
        state = self.getLinkState(body, link, computeForwardKinematics=True)
        return as_pose(state[0], state[1])


def _close(client_id: int, folder: TemporaryDirectory) -> None:
    pybullet.disconnect(client_id)
    folder.cleanup()
