"""Draws a USD stage in flat colours. It knows nothing but the stage, so it checks what was authored."""

import math
from functools import cache
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from pxr import UsdGeom, UsdLux, UsdSemantics, UsdShade

from perception.geometry.camera import Camera, pixel_centres
from perception.geometry.part import Part
from perception.geometry.poses import transform
from perception.geometry.raster import draw_depth

UNIT_INTENSITY = 1000  # A dome this bright shows a surface in its own colour.
MDL_ALBEDO = np.array([0, 1.0, 0])  # Every MDL material is pure green.


class Image(NamedTuple):
    radiance: np.ndarray
    """(H, W, 3) linear RGB."""
    depth: np.ndarray
    """(H, W) metres, and infinite where there is nothing."""
    label_indices: np.ndarray
    """(H, W) indices into `labels`."""
    labels: list[str]
    """BACKGROUND, UNLABELLED, and then the paths of the labelled prims."""


class Surface(NamedTuple):
    points: np.ndarray
    """(V, 3) in the world."""
    faces: np.ndarray
    albedo: np.ndarray
    label_index: int


def draw(stage, camera_paths, tile_resolution, columns, has_textures, shift_pixels):
    """A mosaic of the cameras. `shift_pixels` moves each to the right. Without `has_textures`, textures are white."""
    labels = ["BACKGROUND", "UNLABELLED"]
    surfaces = []
    for prim in visible_prims(stage, UsdGeom.Mesh):
        label = label_of(prim)
        if label not in labels:
            labels.append(label)
        mesh = UsdGeom.Mesh(prim)
        points = transform(world_from_prim(prim), np.array(mesh.GetPointsAttr().Get(), float))
        faces = np.array(mesh.GetFaceVertexIndicesAttr().Get()).reshape(-1, 3)
        surfaces.append(Surface(points, faces, mean_albedo(prim, has_textures), labels.index(label)))

    width, height = tile_resolution
    shape = (math.ceil(len(camera_paths) / columns) * height, columns * width)
    image = Image(np.zeros((*shape, 3)), np.full(shape, np.inf), np.zeros(shape, int), labels)
    for tile, path in enumerate(camera_paths):
        row, column = divmod(tile, columns)
        window = np.s_[row * height : (row + 1) * height, column * width : (column + 1) * width]
        usd_camera = UsdGeom.Camera.Get(stage, path)
        focal_length = usd_camera.GetFocalLengthAttr().Get() * width / usd_camera.GetHorizontalApertureAttr().Get()
        camera = Camera(width, height, focal_length, focal_length, (width - 1) / 2 + shift_pixels, (height - 1) / 2)
        draw_tile(surfaces, usd_camera, camera, *(array[window] for array in image[:3]))
    return image._replace(radiance=image.radiance * illumination(stage))


def draw_tile(surfaces, usd_camera, camera, albedo, depth, label_indices):
    camera_from_world = np.diag([1, -1, -1, 1]) @ np.linalg.inv(world_from_prim(usd_camera.GetPrim()))
    near, far = usd_camera.GetClippingRangeAttr().Get()
    rays = camera.rays(pixel_centres((camera.height, camera.width)))
    for surface in surfaces:
        points = transform(camera_from_world, surface.points)
        if not is_in_frustum(points, rays[-1, -1], far):
            continue
        if len(points) == 4:
            surface_depth = rectangle_depth(points, rays)
        else:
            surface_depth = draw_depth(Part(points, surface.faces, 1), np.eye(4), camera)
        is_nearest = (surface_depth > near) & (surface_depth < far) & (surface_depth < depth)
        albedo[is_nearest] = surface.albedo
        depth[is_nearest] = surface_depth[is_nearest]
        label_indices[is_nearest] = surface.label_index


def is_in_frustum(points, corner_ray, far):
    """False if all points are beyond one of its sides."""
    limits = 1.1 * corner_ray[:2] * points[:, 2:]
    beyond = np.hstack([points[:, :2] > limits, points[:, :2] < -limits, points[:, 2:] > far, points[:, 2:] < 0])
    return not beyond.all(axis=0).any()


def world_from_prim(prim):
    return np.array(UsdGeom.Xformable(prim).ComputeLocalToWorldTransform(0)).T


def visible_prims(stage, schema):
    """Instances are passed over, as in Isaac Sim 5.1."""
    prims = iter(stage.Traverse())
    for prim in prims:
        if prim.IsA(UsdGeom.Imageable) and UsdGeom.Imageable(prim).GetVisibilityAttr().Get() == "invisible":
            prims.PruneChildren()
        elif prim.IsA(schema):
            yield prim


def illumination(stage):
    """The RGB light (3,) that falls on level ground."""
    total = np.zeros(3)
    for prim in visible_prims(stage, UsdLux.DomeLight):
        total += emission(UsdLux.DomeLight(prim))
    for prim in visible_prims(stage, UsdLux.DistantLight):
        cosine = max(0, world_from_prim(prim)[2, 2])
        total += cosine / np.pi * emission(UsdLux.DistantLight(prim))
    return total


def emission(light):
    return np.array(light.GetColorAttr().Get()) * light.GetIntensityAttr().Get() / UNIT_INTENSITY


def mean_albedo(prim, has_textures):
    material, _ = UsdShade.MaterialBindingAPI(prim).ComputeBoundMaterial()
    if not material:
        return np.mean(UsdGeom.Gprim(prim).GetDisplayColorAttr().Get(), axis=0)
    surface = material.ComputeSurfaceSource("mdl")[0]
    if surface.GetImplementationSource() == "sourceAsset":
        source = Path(surface.GetSourceAsset("mdl").resolvedPath).read_text()
        assert f"material {surface.GetSourceAssetSubIdentifier('mdl')}(" in source
        return MDL_ALBEDO
    colour_shader = UsdShade.Shader(surface.GetInput("diffuseColor").GetConnectedSource()[0])
    if colour_shader.GetIdAttr().Get() != "UsdUVTexture":
        primvar = UsdGeom.PrimvarsAPI(prim).GetPrimvar(colour_shader.GetInput("varname").Get())
        return np.mean(primvar.Get(), axis=0)

    scale = np.array(colour_shader.GetInput("scale").Get())[:3]
    texture_colour = mean_colour(colour_shader.GetInput("file").Get().resolvedPath)
    return scale * texture_colour if has_textures else scale


@cache
def mean_colour(path):
    return (cv2.imread(path)[..., ::-1].mean(axis=(0, 1)) / 255) ** 2.2


def rectangle_depth(corners, rays):
    """A plane reaches behind the camera, so rays are intersected with it instead."""
    edges = corners[[1, 3]] - corners[0]
    normal = np.cross(*edges)
    depth = corners[0] @ normal / (rays @ normal)
    along_edges = (rays * depth[..., None] - corners[0]) @ edges.T / np.square(edges).sum(axis=1)
    return np.where((np.abs(along_edges - 0.5) <= 0.5).all(axis=-1), depth, 0)


def label_of(prim):
    """The path of the prim or its nearest ancestor that has a class label."""
    while prim and not prim.HasAPI(UsdSemantics.LabelsAPI, "class"):
        prim = prim.GetParent()
    return str(prim.GetPath()) if prim else "UNLABELLED"
