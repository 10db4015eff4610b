"""The rasterizer's Warp kernels: a visibility buffer, a shadow map, and deferred shading with multisampling.

A buffer's entry packs a surface's closeness, its instance and its face into one integer, so that a single atomic
maximum is the depth test, whatever the order of the threads. An entry of 0 is empty.
"""

from typing import Any

import numpy as np
import warp

warp.set_module_options({"enable_backward": False, "fast_math": True})

MAX_CLOSENESS = warp.constant(200.0)
"""Closeness is the inverse depth for a camera, which puts its near plane at 5 mm, and metres for a light."""
FACE_BITS = warp.constant(24)
INSTANCE_BITS = 8
ALL_FACES = warp.constant(0)
SHADOW_CASTERS = warp.constant(1)

_STEPS_PER_CLOSENESS = warp.constant(1e7)
_FACE_MASK = warp.constant(2**FACE_BITS - 1)
_INSTANCE_MASK = warp.constant(2**INSTANCE_BITS - 1)
_SHADOW_BIAS = warp.constant(1.5)  # Texels of the shadow map.
_MAX_SLOPE = warp.constant(2.0)  # Pixel widths of depth.
_LIGHT_IN_SHADOW = warp.constant(0.3)  # As in MuJoCo Warp.
_MAX_SPECULAR_EXPONENT = warp.constant(128.0)


@warp.struct
class Face:
    """A triangle in its mesh's frame. Each matrix has a column for each corner."""

    normals: warp.mat33
    colours: warp.mat33
    own_uv: warp.mat33
    """For the mesh's own texture. The third row is unused."""
    projected_uv: warp.mat33
    """For any other texture."""


@warp.struct
class Instance:
    """A mesh in a scene. An unused slot has no faces."""

    rotation: warp.mat33
    position: warp.vec3
    scale: warp.vec3
    first_face: int
    face_count: int
    label: int
    casts_shadow: int
    colour: warp.vec3
    keeps_own_colours: int
    texture: int
    """-1 for none."""
    repeat: float
    specular: float
    shininess: float


@warp.struct
class Light:
    towards: warp.vec3
    """The unit vector from a surface to the light."""
    colour: warp.vec3


@warp.struct
class View:
    """A scene's camera and its ambient light."""

    position: warp.vec3
    ray_from_pixel: warp.mat33
    """From (x, y, 1) to a ray in the world frame, which advances one metre along the optical axis."""
    ambient: warp.vec3
    shadow_texel: float
    """Metres. It is 0 if the first light casts no shadow."""


@warp.struct
class Library:
    """What all scenes share."""

    corners: warp.array[warp.mat33]
    """Of each face, as columns. They are apart from `faces`, since rasterizing reads nothing else."""
    faces: warp.array[Face]
    texels: warp.array[warp.vec4ub]
    mipmaps: warp.array2d[warp.vec2i]
    """By texture and level, the index of the first texel and the side, which is a power of two."""


@warp.struct
class _Surface:
    """What shading needs of one face of one instance. Neighbouring pixels mostly share it."""

    weights_from_ray: warp.mat33
    normals: warp.mat33
    colours: warp.mat33
    uv: warp.mat33
    normal: warp.vec3
    """Of the face's plane, towards the camera."""
    distance: float
    """From the camera to that plane."""
    uv_per_metre: float
    texture: int
    specular: float
    exponent: float
    label: int


def zeros(shape: int | tuple[int, ...], struct: Any) -> np.ndarray:
    """A structured array with the fields and the memory layout of one of these structs."""
    return np.zeros(shape, struct.numpy_dtype())


@warp.func
def _closeness(entry: warp.int64) -> float:
    return float(entry >> warp.int64(32)) / _STEPS_PER_CLOSENESS


@warp.func
def _surface_id(entry: warp.int64) -> int:
    return warp.int32(entry)


@warp.func
def _instance_index(surface_id: int) -> int:
    return (surface_id >> FACE_BITS) & _INSTANCE_MASK


@warp.func
def _repeated(column: warp.vec3) -> warp.mat33:
    return warp.matrix_from_cols(column, column, column)


@warp.func
def _fill_triangle(
    buffers: warp.array3d[warp.int64], image: int, projected: warp.mat33, closeness: warp.vec3, surface_id: int
) -> None:
    """The rows of `projected` are the corners' homogeneous x, y and w, and `closeness` is multiplied by w too.

    Edge functions in homogeneous coordinates (Olano and Greer, 1997) need no clipping for corners behind the camera.
    """
    w = projected[2]
    left = 0.0
    top = 0.0
    right = float(buffers.shape[2] - 1)
    bottom = float(buffers.shape[1] - 1)
    if warp.max(w) <= 0.0:
        return
    if warp.min(w) > 0.0:
        x = warp.cw_div(projected[0], w)
        y = warp.cw_div(projected[1], w)
        left = warp.max(left, warp.ceil(warp.min(x)))
        top = warp.max(top, warp.ceil(warp.min(y)))
        right = warp.min(right, warp.floor(warp.max(x)))
        bottom = warp.min(bottom, warp.floor(warp.max(y)))
    if left > right or top > bottom:
        return

    # Measuring from the box's corner keeps small triangles precise in float32.
    x = projected[0] - left * w
    y = projected[1] - top * w
    per_column = warp.cross(y, w)
    determinant = warp.dot(x, per_column)
    if warp.abs(determinant) < 1e-20:
        return
    per_column /= determinant
    per_row = warp.cross(w, x) / determinant
    at_corner = warp.cross(x, y) / determinant
    closeness_per_column = warp.dot(closeness, per_column)
    low_bits = warp.int64(warp.uint32(surface_id))

    for row in range(int(bottom - top) + 1):
        edges = at_corner + float(row) * per_row
        first = 0.0
        last = right - left
        for edge in range(3):
            if per_column[edge] > 0.0:
                first = warp.max(first, -edges[edge] / per_column[edge])
            elif per_column[edge] < 0.0:
                last = warp.min(last, -edges[edge] / per_column[edge])
            elif edges[edge] < 0.0:
                last = -1.0
        if first > last:
            continue
        row_closeness = warp.dot(closeness, edges)
        for column in range(int(warp.ceil(first)), int(last) + 1):
            value = row_closeness + float(column) * closeness_per_column
            if value > 0.0 and value < MAX_CLOSENESS:
                entry = (warp.int64(value * _STEPS_PER_CLOSENESS) << warp.int64(32)) | low_bits
                warp.atomic_max(buffers, image, int(top) + row, int(left) + column, entry)


@warp.kernel
def rasterize(
    corners: warp.array[warp.mat33],
    instances: warp.array2d[Instance],
    projections: warp.array[warp.mat44],
    selection: int,
    first_scene: int,
    buffers: warp.array3d[warp.int64],
) -> None:
    """Draws one instance. A projection takes a point of the world to homogeneous x, y, w and closeness."""
    image, index = warp.tid()
    instance = instances[first_scene + image, index]
    if selection == SHADOW_CASTERS and instance.casts_shadow == 0:
        return
    projection = projections[first_scene + image]
    linear = projection[:3, :3] @ instance.rotation @ warp.diag(instance.scale)
    origin = projection @ warp.vec4(instance.position[0], instance.position[1], instance.position[2], 1.0)
    offset = _repeated(origin[:3])
    closeness_gradient = warp.cw_mul(projection[3, :3] @ instance.rotation, instance.scale)

    for face in range(instance.face_count):
        points = corners[instance.first_face + face]
        closeness = closeness_gradient @ points + warp.vec3(origin[3])
        _fill_triangle(buffers, image, linear @ points + offset, closeness, (index << FACE_BITS) | face)


@warp.func
def _make_surface(library: Library, instance: Instance, face_index: int, camera_position: warp.vec3) -> _Surface:
    face = library.faces[instance.first_face + face_index]
    world_from_mesh = instance.rotation @ warp.diag(instance.scale)
    points = warp.transpose(world_from_mesh @ library.corners[instance.first_face + face_index])
    corner = points[0] + instance.position - camera_position
    edge_1 = points[1] - points[0]
    edge_2 = points[2] - points[0]
    area_vector = warp.cross(edge_1, edge_2)
    weight_1 = warp.cross(edge_2, corner)
    weight_2 = warp.cross(corner, edge_1)
    side = -warp.sign(warp.dot(area_vector, corner))  # Users' meshes have flipped faces, so both sides are lit.

    surface = _Surface()
    surface.weights_from_ray = warp.matrix_from_rows(area_vector - weight_1 - weight_2, weight_1, weight_2) * -side
    surface.normal = warp.normalize(area_vector) * side
    surface.distance = -warp.dot(surface.normal, corner)
    surface.normals = instance.rotation @ warp.diag(warp.cw_div(warp.vec3(side), instance.scale)) @ face.normals
    if instance.keeps_own_colours != 0:
        surface.colours = warp.diag(instance.colour) @ face.colours
        surface.uv = face.own_uv
    else:
        surface.colours = _repeated(instance.colour)
        surface.uv = face.projected_uv * instance.repeat
    uv_area = warp.abs(warp.dot(warp.cross(surface.uv[0], surface.uv[1]), warp.vec3(1.0)))
    surface.uv_per_metre = warp.sqrt(uv_area / warp.max(warp.length(area_vector), 1e-20))
    surface.texture = instance.texture
    surface.label = instance.label
    surface.specular = instance.specular
    surface.exponent = instance.shininess * _MAX_SPECULAR_EXPONENT
    return surface


@warp.func
def _texel(texels: warp.array[warp.vec4ub], mipmap: warp.vec2i, x: int, y: int) -> warp.vec3:
    side = mipmap[1]
    texel = texels[mipmap[0] + (y & (side - 1)) * side + (x & (side - 1))]
    return warp.vec3(float(texel[0]), float(texel[1]), float(texel[2]))


@warp.func
def _sample_texture(library: Library, texture: int, uv: warp.vec3, footprint: float) -> warp.vec3:
    """Bilinear, from the mipmap whose texels are about as large as the pixel's `footprint` in uv."""
    level = int(0)  # noqa: UP018, RUF046  Warp takes a literal for a constant.
    mipmap = library.mipmaps[texture, 0]
    while float(mipmap[1]) * footprint > 1.5 and mipmap[1] > 1:
        level += 1
        mipmap = library.mipmaps[texture, level]
    x = uv[0] * float(mipmap[1]) - 0.5
    y = uv[1] * float(mipmap[1]) - 0.5
    left = int(warp.floor(x))
    top = int(warp.floor(y))
    texels = library.texels
    upper = warp.lerp(_texel(texels, mipmap, left, top), _texel(texels, mipmap, left + 1, top), x - float(left))
    lower = warp.lerp(_texel(texels, mipmap, left, top + 1), _texel(texels, mipmap, left + 1, top + 1), x - float(left))
    return warp.lerp(upper, lower, y - float(top)) * (1.0 / 255.0)


@warp.func
def _lit_fraction(shadow_maps: warp.array3d[warp.int64], image: int, point: warp.vec4, bias: float) -> float:
    """Percentage-closer filtering over four texels. What lies outside the map is lit."""
    last = float(shadow_maps.shape[1] - 1)
    if not (point[0] >= 0.0 and point[1] >= 0.0 and point[0] < last and point[1] < last):
        return 1.0
    left = int(point[0])
    top = int(point[1])
    limit = warp.int64(warp.max(point[3] + bias, 0.0) * _STEPS_PER_CLOSENESS) << warp.int64(32)
    across = point[0] - float(left)
    upper_left = warp.where(shadow_maps[image, top, left] <= limit, 1.0, 0.0)
    upper_right = warp.where(shadow_maps[image, top, left + 1] <= limit, 1.0, 0.0)
    lower_left = warp.where(shadow_maps[image, top + 1, left] <= limit, 1.0, 0.0)
    lower_right = warp.where(shadow_maps[image, top + 1, left + 1] <= limit, 1.0, 0.0)
    upper = warp.lerp(upper_left, upper_right, across)
    lower = warp.lerp(lower_left, lower_right, across)
    return warp.lerp(upper, lower, point[1] - float(top))


@warp.kernel
def shade(
    library: Library,
    instances: warp.array2d[Instance],
    views: warp.array[View],
    lights: warp.array2d[Light],
    shadow_projections: warp.array[warp.mat44],
    shadow_maps: warp.array3d[warp.int64],
    buffers: warp.array3d[warp.int64],
    samples: int,
    first_scene: int,
    rgba: warp.array3d[warp.vec4ub],
    depths: warp.array3d[float],
    labels: warp.array3d[warp.uint8],
) -> None:
    """Shades one row with Blinn-Phong. A pixel has `samples` squared samples, and shades each run of one face once."""
    image, row = warp.tid()
    scene = first_scene + image
    view = views[scene]
    shadow_projection = shadow_projections[scene]
    pixel_size = warp.length(view.ray_from_pixel[:, 0])
    surface = _Surface()
    surface_id = int(-1)  # noqa: UP018, RUF046

    for column in range(rgba.shape[2]):
        ray = view.ray_from_pixel @ warp.vec3(float(column), float(row), 1.0)
        to_camera = -warp.normalize(ray)
        total = warp.vec3()
        covered = float(0.0)  # noqa: UP018
        colour = warp.vec3()
        depth = float(0.0)  # noqa: UP018
        # An even number of samples has no middle one. Alternating between two keeps the masks from shifting.
        middle = (samples - ((row + column) & 1)) // 2
        for sample_row in range(row * samples, (row + 1) * samples):
            for sample_column in range(column * samples, (column + 1) * samples):
                entry = buffers[image, sample_row, sample_column]
                if entry == warp.int64(0):
                    continue
                is_new_face = _surface_id(entry) != surface_id
                if is_new_face:
                    surface_id = _surface_id(entry)
                    instance = instances[scene, _instance_index(surface_id)]
                    surface = _make_surface(library, instance, surface_id & _FACE_MASK, view.position)
                if is_new_face or covered == 0.0:
                    # The pixel's centre may lie outside the face, so its values are clamped to the face's.
                    weights = warp.max(surface.weights_from_ray @ ray, warp.vec3(1e-20))
                    weights /= weights[0] + weights[1] + weights[2]
                    slant = warp.max(-warp.dot(surface.normal, ray), 1e-3)
                    depth = surface.distance / slant
                    normal = warp.normalize(surface.normals @ weights)
                    albedo = surface.colours @ weights
                    if surface.texture >= 0:
                        footprint = surface.uv_per_metre * depth * pixel_size / warp.sqrt(slant)
                        texel = _sample_texture(library, surface.texture, surface.uv @ weights, footprint)
                        albedo = warp.cw_mul(albedo, texel)

                    diffuse = view.ambient
                    highlight = warp.vec3()
                    for index in range(lights.shape[1]):
                        light = lights[scene, index]
                        incidence = warp.dot(normal, light.towards)
                        if incidence <= 0.0:
                            continue
                        arriving = light.colour
                        if index == 0:
                            if view.shadow_texel > 0.0:
                                bias = _SHADOW_BIAS * view.shadow_texel
                                point = view.position + ray * depth + surface.normal * bias
                                in_map = shadow_projection @ warp.vec4(point[0], point[1], point[2], 1.0)
                                lit = _lit_fraction(shadow_maps, image, in_map, view.shadow_texel)
                                arriving *= warp.lerp(_LIGHT_IN_SHADOW, 1.0, lit)
                            # Only the strongest light has a highlight. This is (1 - x / 8) ** 8, for exp(-x).
                            alignment = warp.dot(normal, warp.normalize(light.towards + to_camera))
                            falloff = warp.max(1.0 - surface.exponent * (1.0 - alignment) / 8.0, 0.0)
                            falloff *= falloff
                            falloff *= falloff
                            highlight = arriving * (surface.specular * falloff * falloff)
                        diffuse += arriving * incidence
                    colour = warp.min(warp.cw_mul(albedo, diffuse) + highlight, warp.vec3(1.0))
                total += colour
                covered += 1.0
                if sample_row == row * samples + middle and sample_column == column * samples + middle:
                    # The depth is that at the pixel's centre, unless the face is too steep to be extended so far.
                    sample_depth = 1.0 / _closeness(entry)
                    max_change = _MAX_SLOPE * pixel_size * sample_depth
                    depths[scene, row, column] = warp.clamp(depth, sample_depth - max_change, sample_depth + max_change)
                    labels[scene, row, column] = warp.uint8(surface.label)

        scale = 255.0 / float(samples * samples)
        total = total * scale + warp.vec3(0.5)
        alpha = covered * scale + 0.5
        rgba[scene, row, column] = warp.vec4ub(
            warp.uint8(total[0]), warp.uint8(total[1]), warp.uint8(total[2]), warp.uint8(alpha)
        )
