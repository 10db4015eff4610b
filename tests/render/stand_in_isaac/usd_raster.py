"""Draws a USD stage in flat colours. It knows nothing but the stage, so it checks what was authored."""

import cv2
import numpy as np
from pxr import UsdGeom, UsdLux, UsdSemantics, UsdShade

from perception.geometry.camera import Camera, pixel_centres
from perception.geometry.part import Part
from perception.geometry.poses import transform
from perception.geometry.raster import draw_depth


def world_from(prim):
    return np.array(UsdGeom.Xformable(prim).ComputeLocalToWorldTransform(0)).T


def shown(stage, kind):
    """Instances are passed over, as in Isaac Sim 5.1."""
    prims = (prim for prim in stage.Traverse() if prim.IsA(kind))
    return [prim for prim in prims if UsdGeom.Imageable(prim).ComputeVisibility() != "invisible"]


def illumination(stage):
    """On level ground."""
    light = np.zeros(3)
    for kind in (UsdLux.DomeLight, UsdLux.DistantLight):
        for prim in shown(stage, kind):
            share = 1 if kind is UsdLux.DomeLight else max(0, world_from(prim)[2, 2]) / np.pi
            light += share * np.array(kind(prim).GetColorAttr().Get()) * kind(prim).GetIntensityAttr().Get() / 1000
    return light


def albedo(prim, textures):
    surface = UsdShade.MaterialBindingAPI(prim).ComputeBoundMaterial()[0].ComputeSurfaceSource()[0]
    source = UsdShade.Shader(surface.GetInput("diffuseColor").GetConnectedSource()[0])
    if source.GetIdAttr().Get() != "UsdUVTexture":
        return np.mean(UsdGeom.PrimvarsAPI(prim).GetPrimvar(source.GetInput("varname").Get()).Get(), axis=0)
    image = cv2.imread(source.GetInput("file").Get().resolvedPath)[..., ::-1] / 255
    return np.array(source.GetInput("scale").Get())[:3] * (image.mean(axis=(0, 1)) ** 2.2 if textures else 1)


def mesh_depth(prim, camera_from_prim, lens):
    mesh = UsdGeom.Mesh(prim)
    points = transform(camera_from_prim, np.array(mesh.GetPointsAttr().Get()))
    if len(points) > 4:
        faces = np.array(mesh.GetFaceVertexIndicesAttr().Get()).reshape(-1, 3)
        return draw_depth(Part(points, faces, 1), np.eye(4), lens)
    normal = np.cross(points[1] - points[0], points[2] - points[0])  # A plane, which reaches behind the camera.
    return points[0] @ normal / (lens.rays(pixel_centres((lens.height, lens.width))) @ normal)


def labelled_path(prim):
    while prim and not prim.HasAPI(UsdSemantics.LabelsAPI, "class"):
        prim = prim.GetParent()
    return str(prim.GetPath()) if prim else "UNLABELLED"


def draw(stage, camera_path, width, height, textures, shift):
    """Linear RGB, depth, and for each pixel an index into the list of labelled paths that comes last."""
    camera = UsdGeom.Camera.Get(stage, camera_path)
    focal = camera.GetFocalLengthAttr().Get() * width / camera.GetHorizontalApertureAttr().Get()
    lens = Camera(width, height, focal, focal, (width - 1) / 2 + shift, (height - 1) / 2)
    camera_from_world = np.diag([1, -1, -1, 1]) @ np.linalg.inv(world_from(camera.GetPrim()))
    near, far = camera.GetClippingRangeAttr().Get()
    rgb, depth, ids = np.zeros((height, width, 3)), np.full((height, width), np.inf), np.zeros((height, width), int)
    paths = ["BACKGROUND", "UNLABELLED"]
    for prim in shown(stage, UsdGeom.Mesh):
        own = mesh_depth(prim, camera_from_world @ world_from(prim), lens)
        nearest = (own > near) & (own < far) & (own < depth)
        paths += {labelled_path(prim)} - set(paths)
        rgb[nearest], depth[nearest], ids[nearest] = (
            albedo(prim, textures),
            own[nearest],
            paths.index(labelled_path(prim)),
        )
    return rgb * illumination(stage), depth, ids, paths
