"""Draws a USD stage in flat colours. It knows nothing but the stage, so it checks what was authored."""

from typing import NamedTuple

import cv2
import numpy as np
from pxr import UsdGeom, UsdLux, UsdSemantics, UsdShade

from perception.geometry.camera import Camera, pixel_centres
from perception.geometry.part import Part
from perception.geometry.poses import transform
from perception.geometry.raster import draw_depth

UNIT_INTENSITY = 1000  # A dome this bright shows a surface in its own colour.


class Image(NamedTuple):
    radiance: np.ndarray
    """(H, W, 3) linear RGB."""
    depth: np.ndarray
    """(H, W) metres, and infinite where there is nothing."""
    label_indices: np.ndarray
    """(H, W) indices into `labels`."""
    labels: list[str]
    """BACKGROUND, UNLABELLED, and then the paths of the labelled prims."""


def draw(stage, camera_path, resolution, has_textures, shift_pixels):
    """`shift_pixels` moves the image to the right. Without `has_textures`, every texture is white."""
    width, height = resolution
    usd_camera = UsdGeom.Camera.Get(stage, camera_path)
    focal_length = usd_camera.GetFocalLengthAttr().Get() * width / usd_camera.GetHorizontalApertureAttr().Get()
    camera = Camera(width, height, focal_length, focal_length, (width - 1) / 2 + shift_pixels, (height - 1) / 2)
    camera_from_world = np.diag([1, -1, -1, 1]) @ np.linalg.inv(world_from_prim(usd_camera.GetPrim()))
    near, far = usd_camera.GetClippingRangeAttr().Get()

    albedo = np.zeros((height, width, 3))
    depth = np.full((height, width), np.inf)
    label_indices = np.zeros((height, width), int)
    labels = ["BACKGROUND", "UNLABELLED"]
    for prim in visible_prims(stage, UsdGeom.Mesh):
        label = label_of(prim)
        if label not in labels:
            labels.append(label)
        prim_depth = mesh_depth(prim, camera_from_world @ world_from_prim(prim), camera)
        is_nearest = (prim_depth > near) & (prim_depth < far) & (prim_depth < depth)
        albedo[is_nearest] = mean_albedo(prim, has_textures)
        depth[is_nearest] = prim_depth[is_nearest]
        label_indices[is_nearest] = labels.index(label)
    return Image(albedo * illumination(stage), depth, label_indices, labels)


def world_from_prim(prim):
    return np.array(UsdGeom.Xformable(prim).ComputeLocalToWorldTransform(0)).T


def visible_prims(stage, schema):
    """Instances are passed over, as in Isaac Sim 5.1."""
    prims = [prim for prim in stage.Traverse() if prim.IsA(schema)]
    return [prim for prim in prims if UsdGeom.Imageable(prim).ComputeVisibility() != "invisible"]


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
    surface = material.ComputeSurfaceSource()[0]
    colour_shader = UsdShade.Shader(surface.GetInput("diffuseColor").GetConnectedSource()[0])
    if colour_shader.GetIdAttr().Get() != "UsdUVTexture":
        primvar = UsdGeom.PrimvarsAPI(prim).GetPrimvar(colour_shader.GetInput("varname").Get())
        return np.mean(primvar.Get(), axis=0)

    scale = np.array(colour_shader.GetInput("scale").Get())[:3]
    texture = cv2.imread(colour_shader.GetInput("file").Get().resolvedPath)[..., ::-1] / 255
    if not has_textures:
        return scale
    return scale * texture.mean(axis=(0, 1)) ** 2.2


def mesh_depth(prim, camera_from_prim, camera):
    mesh = UsdGeom.Mesh(prim)
    points = transform(camera_from_prim, np.array(mesh.GetPointsAttr().Get()))
    if len(points) > 4:
        faces = np.array(mesh.GetFaceVertexIndicesAttr().Get()).reshape(-1, 3)
        return draw_depth(Part(points, faces, 1), np.eye(4), camera)
    # A plane reaches behind the camera, so rays are intersected with it instead.
    normal = np.cross(points[1] - points[0], points[2] - points[0])
    rays = camera.rays(pixel_centres((camera.height, camera.width)))
    return points[0] @ normal / (rays @ normal)


def label_of(prim):
    """The path of the prim or its nearest ancestor that has a class label."""
    while prim and not prim.HasAPI(UsdSemantics.LabelsAPI, "class"):
        prim = prim.GetParent()
    return str(prim.GetPath()) if prim else "UNLABELLED"
