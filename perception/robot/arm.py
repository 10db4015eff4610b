"""A fixed-base arm of hinge joints, each with a position servo. Its base frame is the world."""

from pathlib import Path

import mujoco
import numpy as np

from perception.geometry.poses import rigid
from perception.scene.description import SOLIDS, Material, Shape


def _pose(position: np.ndarray, quaternion: np.ndarray) -> np.ndarray:
    rotation = np.empty(9)
    mujoco.mju_quat2Mat(rotation, quaternion)
    return rigid(rotation.reshape(3, 3), position)


class Arm:
    def __init__(self) -> None:
        self.model = model = mujoco.MjModel.from_xml_string(Path(__file__).with_name("arm.xml").read_text())
        self.joint_names = [model.joint(index).name for index in range(model.njnt)]
        self.limits = model.jnt_range.copy()
        """(J, 2) radians."""
        self.home = model.key("home").qpos.copy()
        self.tool_site = model.site("tool").id
        self._data = mujoco.MjData(model)

    def chain(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each link's pose (J, 4, 4) in the one before at zero angle, its joint's axis (J, 3), and the tool (3,)."""
        model = self.model
        links = np.array([_pose(model.body_pos[body], model.body_quat[body]) for body in model.jnt_bodyid])
        return links, model.jnt_axis.copy(), model.site_pos[self.tool_site].copy()

    def can_reach(self, point: np.ndarray) -> bool:
        """Whether the tool gets within 5 mm of `point` (3,) inside the joint limits."""
        from scipy.optimize import least_squares

        def miss(joints: np.ndarray) -> np.ndarray:
            return self._posed(joints).site_xpos[self.tool_site] - point

        return bool(np.linalg.norm(least_squares(miss, self.home, bounds=self.limits.T).fun) < 0.005)

    def shapes(self, joints: np.ndarray) -> list[Shape]:
        """The arm as a renderer draws it."""
        data, shapes = self._posed(joints), []
        for index in range(self.model.ngeom):
            geom = self.model.geom(index)
            kind = mujoco.mjtGeom(geom.type[0]).name.removeprefix("mjGEOM_").lower()
            if kind in SOLIDS:
                half_size = geom.size[[0, 0, 1]] if kind in ("capsule", "cylinder") else geom.size.copy()
                pose = _pose(data.geom_xpos[index], data.geom_xquat[index])
                shapes.append(Shape(kind, pose, half_size, Material(geom.rgba[:3].copy(), specular=0.3)))
        return shapes

    def _posed(self, joints: np.ndarray) -> mujoco.MjData:
        self._data.qpos = joints
        mujoco.mj_kinematics(self.model, self._data)
        return self._data
