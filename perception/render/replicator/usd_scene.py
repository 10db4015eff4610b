"""Writes each scene as a small USD layer over the base stage. Any USD viewer opens it."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from pxr import Gf, Sdf, Usd, Vt

from perception.geometry.camera import Camera
from perception.geometry.poses import rigid, rotation_about_z, rotation_between
from perception.render.replicator import usd_base
from perception.render.replicator.usd_materials import WHITE_TEXTURE
from perception.scene.assets import Assets
from perception.scene.description import Capacity, Material, MeshInstance, Scene, Shape

GAMMA = 2.2
"""A scene's colours are as a screen shows them, and USD's are linear."""
_HORIZONTAL_APERTURE = 20.955  # Any value will do, since only its ratio to the focal length counts.
_OPENCV_FROM_USD_CAMERA = np.diag([1, -1, -1, 1])  # A USD camera looks down -z, with y up.
_USD_LIGHT_DIRECTION = np.array([0, 0, -1.0])

_Attributes = dict[str, object]
"""Values to set, by the path of the USD attribute."""


class SceneWriter:
    """Writes the base stage into `folder` when it is created, and then one layer for each scene.

    `gain` is the intensity of a dome light under which a surface shows in its own colour.
    """

    def __init__(self, folder: Path, assets: Assets, domes: np.ndarray, capacity: Capacity, gain: float) -> None:
        usd_base.write_base(folder, assets, domes, capacity)
        self._folder = folder
        self._meshes = assets.meshes
        self._dome_count = len(domes)
        self._capacity = capacity
        self._gain = gain

        # This layer is never saved. It has a path so that the relative path of the base stage resolves.
        self._layer = Sdf.Layer.New(Sdf.FileFormat.FindByExtension("usda"), str(folder / "unsaved.usda"))
        self._layer.subLayerPaths.append(f"./{usd_base.BASE}")
        self._stage = Usd.Stage.Open(self._layer)
        usd_base.set_stage_conventions(self._stage)

    def write(self, scene: Scene, camera: Camera, name: str) -> Path:
        """Writes the scene to the file `name` in the folder, and returns its path.

        `camera` is used in place of the scene's intrinsics. It must be centred and have square pixels, which is all
        that a plain USD camera can be.
        """
        attributes = _camera_attributes(scene.world_from_camera, camera)
        # Every slot's visibility is stated, so that a scene can be copied over whichever one came before it.
        attributes |= self._hide_all_slots()
        for slot, placed in zip(self._capacity.assign_slots(scene), scene.placed, strict=True):
            attributes |= self._mesh_attributes(slot, placed)
        attributes |= _shape_attributes(scene)
        attributes |= self._light_attributes(scene)

        self._stage.RemovePrim(usd_base.WORLD)  # This clears the previous scene's layer, and leaves the base alone.
        for attribute_path, value in attributes.items():
            self._stage.GetAttributeAtPath(attribute_path).Set(value)
        path = self._folder / name
        self._layer.Export(str(path))
        return path

    def _hide_all_slots(self) -> _Attributes:
        attributes: _Attributes = {}
        slot_counts = usd_base.shape_slot_counts(self._capacity.solids) | {"light": self._capacity.lights}
        for kind, count in slot_counts.items():
            for index in range(count):
                attributes |= _hide(usd_base.slot_path(kind, index))
        for slot, mesh_index in enumerate(self._capacity.mesh_slots):
            attributes |= _hide(usd_base.geometry_path(slot, own_colours=False))
            if self._meshes[mesh_index].colours is not None:
                attributes |= _hide(usd_base.geometry_path(slot, own_colours=True))
        return attributes

    def _mesh_attributes(self, slot: int, placed: MeshInstance) -> _Attributes:
        mesh = self._meshes[placed.mesh]
        material = placed.material
        path = usd_base.geometry_path(slot, placed.keeps_own_colours)
        world_from_centred_mesh = placed.world_from_mesh @ rigid(translation=mesh.part.centre)
        attributes = _show(path) | _transform(usd_base.mesh_slot_path(slot), world_from_centred_mesh)

        if not placed.keeps_own_colours or mesh.colours is None:
            attributes |= _textured_material(path, material, _texture_file(material))
        elif mesh.texture is not None:
            attributes |= _textured_material(path, material, usd_base.mesh_texture_file(placed.mesh))
        else:
            linear_colours = (mesh.colours / 255 * material.colour).clip(0, 1) ** GAMMA
            attributes |= _gloss(path, material)
            attributes[f"{path}.primvars:displayColor"] = Vt.Vec3fArray.FromNumpy(linear_colours)
        return attributes

    def _light_attributes(self, scene: Scene) -> _Attributes:
        dome_choice, dome_angle = scene.dome
        dome_file = usd_base.dome_file(int(dome_choice * self._dome_count))
        attributes = _emission(usd_base.DOME, scene.ambient, self._gain)
        attributes |= _transform(usd_base.DOME, rigid(rotation_about_z(dome_angle)))
        attributes[f"{usd_base.DOME}.inputs:texture:file"] = Sdf.AssetPath(dome_file)

        distant_gain = np.pi * self._gain  # A uniform dome of radiance 1 gives a surface an irradiance of pi.
        for index, light in enumerate(scene.lights):
            path = usd_base.slot_path("light", index)
            attributes |= _show(path)
            attributes |= _emission(path, light.colour, distant_gain)
            attributes |= _transform(path, rigid(rotation_between(_USD_LIGHT_DIRECTION, light.direction)))
            attributes[f"{path}.inputs:shadow:enable"] = bool(light.casts_shadow)
        return attributes


def _camera_attributes(world_from_camera: np.ndarray, camera: Camera) -> _Attributes:
    path = usd_base.CAMERA
    return {
        **_transform(path, world_from_camera @ _OPENCV_FROM_USD_CAMERA),
        f"{path}.focalLength": camera.fx * _HORIZONTAL_APERTURE / camera.width,
        f"{path}.horizontalAperture": _HORIZONTAL_APERTURE,
        f"{path}.verticalAperture": _HORIZONTAL_APERTURE * camera.height / camera.width,
    }


def _shape_attributes(scene: Scene) -> _Attributes:
    attributes: _Attributes = {}
    used_slots: Counter[str] = Counter()
    for shape in scene.shapes:
        for kind, world_from_unit_shape in _unit_shapes(shape):
            path = usd_base.slot_path(kind, used_slots[kind])
            used_slots[kind] += 1
            attributes |= _show(path)
            attributes |= _transform(path, world_from_unit_shape)
            attributes |= _textured_material(path, shape.material, _texture_file(shape.material))
    return attributes


def _unit_shapes(shape: Shape) -> Iterator[tuple[str, np.ndarray]]:
    """The unit shapes that make up `shape`: the kind of each, and the (4, 4) that scales it and places it."""
    if shape.kind not in ("cylinder", "capsule"):
        yield shape.kind, shape.world_from_shape @ np.diag([*shape.half_size, 1])
        return
    radius, _, half_length = shape.half_size
    yield "cylinder", shape.world_from_shape @ np.diag([radius, radius, half_length, 1])
    if shape.kind == "capsule":
        for cap_z in (-half_length, half_length):
            yield "ellipsoid", shape.world_from_shape @ rigid(np.eye(3) * radius, np.array([0, 0, cap_z]))


def _show(path: str) -> _Attributes:
    return {f"{path}.visibility": "inherited"}


def _hide(path: str) -> _Attributes:
    return {f"{path}.visibility": "invisible"}


def _transform(path: str, world_from_prim: np.ndarray) -> _Attributes:
    return {f"{path}.xformOp:transform": Gf.Matrix4d(world_from_prim.T.tolist())}  # USD's vectors are rows.


def _emission(light_path: str, rgb_intensity: np.ndarray, gain: float) -> _Attributes:
    """Splits an RGB intensity (3,) into USD's colour, whose largest channel is 1, and its intensity."""
    peak = max(float(rgb_intensity.max()), 1e-9)
    colour = rgb_intensity / peak
    return {
        f"{light_path}.inputs:color": Gf.Vec3f(*colour.tolist()),
        f"{light_path}.inputs:intensity": gain * peak,
    }


def _texture_file(material: Material) -> str:
    return WHITE_TEXTURE if material.texture is None else usd_base.shared_texture_file(material.texture)


def _textured_material(mesh_path: str, material: Material, texture_file: str) -> _Attributes:
    path = usd_base.material_path(mesh_path)
    linear_colour = material.colour**GAMMA
    return {
        **_gloss(mesh_path, material),
        f"{path}/Texture.inputs:file": Sdf.AssetPath(texture_file),
        f"{path}/Texture.inputs:scale": Gf.Vec4f(*linear_colour.tolist(), 1),
        f"{path}/Tiles.inputs:scale": Gf.Vec2f(float(material.repeat)),
    }


def _gloss(mesh_path: str, material: Material) -> _Attributes:
    path = usd_base.material_path(mesh_path)
    return {
        f"{path}/Surface.inputs:roughness": 1 - material.shininess,
        f"{path}/Surface.inputs:metallic": float(material.is_metal),
        # A specular of 0.5 is common plastic, whose index of refraction is 1.5.
        f"{path}/Surface.inputs:ior": 1 + material.specular,
    }
