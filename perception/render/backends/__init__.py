"""The sources of a job's frames, one in each file. `base` has their interface, and `render.registry` their names."""

from perception.render.backends.base import Backend
from perception.render.backends.warp import Warp

__all__ = ["Backend", "Warp"]
