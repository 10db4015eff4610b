"""Screen-space ambient occlusion for the Warp renderer, which darkens creases and gives soft contact shadows."""

import numpy as np
import warp

from perception.geometry.camera import Camera

_DIRECTIONS = warp.constant(8)
_STEPS = warp.constant(3)  # Along each direction.
_MIN_SINE = warp.constant(0.1)  # A horizon lower than this is the surface's own roughness.
_MIN_RADIUS_PIXELS = warp.constant(3.0)


@warp.func
def _point(depth: warp.array2d[warp.float32], intrinsics: warp.vec4, row: int, column: int) -> warp.vec3:
    """What a pixel shows, in the camera frame. Past the image's edge it is what the edge shows."""
    row = warp.clamp(row, 0, depth.shape[0] - 1)
    column = warp.clamp(column, 0, depth.shape[1] - 1)
    x = (float(column) - intrinsics[2]) / intrinsics[0]
    y = (float(row) - intrinsics[3]) / intrinsics[1]
    return depth[row, column] * warp.vec3(x, y, 1.0)


@warp.func
def _tangent(before: warp.vec3, point: warp.vec3, after: warp.vec3) -> warp.vec3:
    """The shorter of the two differences, since the longer may cross to another surface."""
    backward = point - before
    forward = after - point
    if warp.length_sq(backward) == 0.0:
        return forward
    if warp.length_sq(forward) == 0.0 or warp.length_sq(backward) < warp.length_sq(forward):
        return backward
    return forward


@warp.kernel(enable_backward=False)
def _occlusion_kernel(
    depth: warp.array2d[warp.float32], intrinsics: warp.vec4, radius: float, occlusion: warp.array2d[warp.float32]
) -> None:
    """Averages, over directions in the image, the sine of the horizon's angle above the surface."""
    row, column = warp.tid()
    if depth[row, column] <= 0.0:
        return
    point = _point(depth, intrinsics, row, column)
    right = _tangent(_point(depth, intrinsics, row, column - 1), point, _point(depth, intrinsics, row, column + 1))
    down = _tangent(_point(depth, intrinsics, row - 1, column), point, _point(depth, intrinsics, row + 1, column))
    normal = warp.normalize(warp.cross(down, right))
    radius_pixels = warp.max(radius * intrinsics[0] / point[2], _MIN_RADIUS_PIXELS)

    # The four pixels of each 2 x 2 block search different directions, which hides the bands of so few.
    phase = float(2 * (row % 2) + column % 2) / 4.0
    total = float(0.0)  # noqa: UP018 (Warp can change only a variable that is declared so)
    for direction in range(_DIRECTIONS):
        angle = 2.0 * warp.pi * (float(direction) + phase) / float(_DIRECTIONS)
        cosine = warp.cos(angle)
        sine = warp.sin(angle)
        horizon = float(0.0)  # noqa: UP018
        for step in range(_STEPS):
            fraction = (float(step) + 0.6 + 0.4 * phase) / float(_STEPS)
            pixels = 1.0 + radius_pixels * fraction * fraction
            other = _point(
                depth, intrinsics, row + int(warp.round(pixels * sine)), column + int(warp.round(pixels * cosine))
            )
            offset = other - point
            distance = warp.length(offset)
            if other[2] > 0.0 and distance > 0.0:
                falloff = radius * radius / (radius * radius + distance * distance)
                horizon = warp.max(horizon, (warp.dot(normal, offset) / distance - _MIN_SINE) * falloff)
        total += horizon
    occlusion[row, column] = total / float(_DIRECTIONS)


def ambient_occlusion(depth: np.ndarray, camera: Camera, radius: float) -> np.ndarray:
    """Returns (H, W) from 0 to 1: the fraction of each pixel's sky that surfaces within about `radius` hide.

    `depth` (H, W) and `radius` are in metres. Call it with a Warp device in scope.
    """
    occlusion = warp.zeros(depth.shape, warp.float32)
    intrinsics = warp.vec4(camera.fx, camera.fy, camera.cx, camera.cy)
    inputs = [warp.array(depth, warp.float32), intrinsics, radius]
    warp.launch(_occlusion_kernel, dim=depth.shape, inputs=inputs, outputs=[occlusion])
    return occlusion.numpy()
