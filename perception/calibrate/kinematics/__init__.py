"""Physics-guided adaptation: an episode's joint readings say where the arm must be in each of its frames."""

from perception.calibrate.kinematics.method import Kinematics

__all__ = ["Kinematics"]
