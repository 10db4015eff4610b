"""Writes the scenes of each step as a small USD layer over the base stage. Any USD viewer opens it."""

import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from pxr import Gf, Sdf, Usd, Vt

from perception.geometry.poses import rigid, rotation_about_z, rotation_between
from perception.render.config import ReplicatorConfig
from perception.render.replicator import usd_base
from perception.render.replicator.frames import covering_camera
from perception.render.replicator.layout import StageLayout, assign_copies
from perception.render.replicator.usd_materials import WHITE_TEXTURE
from perception.render.replicator.user_files import UserFiles, clutter_payloads
from perception.scene.assets import Assets
from perception.scene.description import Material, MeshInstance, Scene, Shape

GAMMA = 2.2
"""A scene's colours are as a screen shows them, and USD's are linear."""
_UNIT_DOME_INTENSITY = 1000  # It lights a surface to its own colour, going by NVIDIA's examples.
_HORIZONTAL_APERTURE = 20.955  # Any value will do, since only its ratio to the focal length counts.
_OPENCV_FROM_USD_CAMERA = np.diag([1, -1, -1, 1])  # A USD camera looks down -z, with y up.
_USD_LIGHT_DIRECTION = np.array([0, 0, -1.0])

_Attributes = dict[str, object]
"""Values to set, by the path of the USD property. That of a relationship is an `Sdf.Path`."""


class SceneWriter:
    """Writes the base stage into `folder` when it is created, and then one layer for each step."""

    def __init__(
        self,
        folder: Path,
        assets: Assets,
        domes: np.ndarray,
        layout: StageLayout,
        user_files: UserFiles,
        config: ReplicatorConfig,
    ) -> None:
        self._payloads = clutter_payloads(assets)
        usd_base.write_base(folder, assets, domes, layout, user_files, self._payloads)
        self._folder = folder
        self._meshes = assets.meshes
        self._dome_count = len(domes)
        self._layout = layout
        self._capacity = layout.bounds.capacity
        self._gain = _UNIT_DOME_INTENSITY * config.light_gain
        self._environment_prob = config.environment_prob if user_files.environment else 0
        self._mdl_count = len(user_files.materials)
        # An MDL material stands for each of the first textures, so the sampler's random choice serves for both.
        self._replaced_textures = config.material_prob * len(assets.textures) if user_files.materials else 0

        # This layer is never saved. It has a path so that the relative path of the base stage resolves.
        self._layer = Sdf.Layer.New(Sdf.FileFormat.FindByExtension("usda"), str(folder / "unsaved.usda"))
        self._layer.subLayerPaths.append(f"./{usd_base.BASE}")
        self._stage = Usd.Stage.Open(self._layer, load=Usd.Stage.LoadNone)
        usd_base.set_stage_conventions(self._stage)

    def write(self, scenes: Sequence[Scene], name: str) -> Path:
        """Writes one scene for each of the first tiles to the file `name`, with the lights of the first."""
        # Every slot's visibility is stated, so that a step can be copied over whichever one came before it.
        attributes = self._hide_all_slots()
        attributes |= self._light_attributes(scenes[0])
        copies = assign_copies(scenes)
        for tile, (scene, copy) in enumerate(zip(scenes, copies, strict=True)):
            attributes |= self._camera_attributes(tile, scene, copy)
            if tile == copies.index(copy):
                attributes |= self._copy_attributes(usd_base.copy_path(copy), scene)

        self._stage.RemovePrim(usd_base.WORLD)  # This clears the previous step's layer, and leaves the base alone.
        for property_path, value in attributes.items():
            if isinstance(value, Sdf.Path):
                self._stage.GetRelationshipAtPath(property_path).SetTargets([value])
            else:
                self._stage.GetAttributeAtPath(property_path).Set(value)
        path = self._folder / name
        self._layer.Export(str(path))
        return path

    def _hide_all_slots(self) -> _Attributes:
        paths = [usd_base.light_path(index) for index in range(self._capacity.lights)]
        for copy in range(self._layout.copies):
            root = usd_base.copy_path(copy)
            if self._environment_prob:
                paths.append(usd_base.environment_path(root))
            for kind, count in self._layout.bounds.shape_slots.items():
                paths += [usd_base.shape_path(root, kind, index) for index in range(count)]
            for slot, mesh_index in enumerate(self._capacity.mesh_slots):
                if mesh_index not in self._payloads:
                    paths.append(usd_base.geometry_path(root, slot, own_colours=False))
                if mesh_index in self._payloads or self._meshes[mesh_index].colours is not None:
                    paths.append(usd_base.geometry_path(root, slot, own_colours=True))
        return {f"{path}.visibility": "invisible" for path in paths}

    def _camera_attributes(self, tile: int, scene: Scene, copy: int) -> _Attributes:
        path = usd_base.camera_path(tile)
        camera = covering_camera(scene.camera, self._layout.mosaic.tile_size).camera
        stage_from_camera = rigid(translation=self._layout.copy_origin(copy)) @ scene.world_from_camera
        return {
            **_transform(path, stage_from_camera @ _OPENCV_FROM_USD_CAMERA),
            f"{path}.focalLength": camera.fx * _HORIZONTAL_APERTURE / camera.width,
            f"{path}.horizontalAperture": _HORIZONTAL_APERTURE,
            f"{path}.verticalAperture": _HORIZONTAL_APERTURE * camera.height / camera.width,
        }

    def _copy_attributes(self, root: str, scene: Scene) -> _Attributes:
        in_environment = scene_seed(scene) / 2**32 < self._environment_prob
        attributes = _show(usd_base.environment_path(root)) if in_environment else {}
        for slot, placed in zip(self._capacity.assign_slots(scene), scene.placed, strict=True):
            attributes |= self._mesh_attributes(root, slot, placed)

        used_slots: Counter[str] = Counter()
        for shape in scene.shapes:
            if shape.kind == "plane" and in_environment:
                continue
            for kind, world_from_unit_shape in _unit_shapes(shape):
                path = usd_base.shape_path(root, kind, used_slots[kind])
                used_slots[kind] += 1
                attributes |= _show(path)
                attributes |= _transform(path, world_from_unit_shape)
                attributes |= self._random_material(path, shape.material)
                if kind == "plane":  # Walls stand for a lit room, and would otherwise shut out the lights.
                    attributes[f"{path}.{usd_base.NO_SHADOW}"] = bool(abs(shape.world_from_shape[2, 2]) < 0.5)
        return attributes

    def _mesh_attributes(self, root: str, slot: int, placed: MeshInstance) -> _Attributes:
        mesh = self._meshes[placed.mesh]
        material = placed.material
        is_payload = placed.mesh in self._payloads
        has_own_colours = placed.keeps_own_colours and mesh.colours is not None
        path = usd_base.geometry_path(root, slot, is_payload or has_own_colours)
        world_from_centred_mesh = placed.world_from_mesh @ rigid(translation=mesh.part.centre)
        attributes = _show(path) | _transform(usd_base.mesh_slot_path(root, slot), world_from_centred_mesh)

        if is_payload:
            return attributes
        if not has_own_colours:
            return attributes | self._random_material(path, material)
        if mesh.texture is not None:
            return attributes | _textured_material(path, material, usd_base.mesh_texture_file(placed.mesh))
        linear_colours = (np.asarray(mesh.colours) / 255 * material.colour).clip(0, 1) ** GAMMA
        attributes[f"{path}.primvars:displayColor"] = Vt.Vec3fArray.FromNumpy(linear_colours)
        return attributes | _gloss(path, material)

    def _random_material(self, mesh_path: str, material: Material) -> _Attributes:
        binding = f"{mesh_path}.material:binding"
        texture = material.texture
        if texture is not None and texture < self._replaced_textures:
            return {binding: Sdf.Path(usd_base.mdl_material_path(texture % self._mdl_count))}
        texture_file = WHITE_TEXTURE if texture is None else usd_base.shared_texture_file(texture)
        attributes = _textured_material(mesh_path, material, texture_file)
        if self._mdl_count:
            attributes[binding] = Sdf.Path(usd_base.material_path(mesh_path))
        return attributes

    def _light_attributes(self, scene: Scene) -> _Attributes:
        dome_choice, dome_angle = scene.dome
        dome_file = usd_base.dome_file(int(dome_choice * self._dome_count))
        attributes = _emission(usd_base.DOME, scene.ambient, self._gain)
        attributes |= _transform(usd_base.DOME, rigid(rotation_about_z(dome_angle)))
        attributes[f"{usd_base.DOME}.inputs:texture:file"] = Sdf.AssetPath(dome_file)

        distant_gain = np.pi * self._gain  # A uniform dome of radiance 1 gives a surface an irradiance of pi.
        for index, light in enumerate(scene.lights):
            path = usd_base.light_path(index)
            attributes |= _show(path)
            attributes |= _emission(path, light.colour, distant_gain)
            attributes |= _transform(path, rigid(rotation_between(_USD_LIGHT_DIRECTION, light.direction)))
            attributes[f"{path}.inputs:shadow:enable"] = bool(light.casts_shadow)
        return attributes


def scene_seed(scene: Scene) -> int:
    """32 random bits that are the same for every view of a scene, whichever step draws it."""
    poses = [placed.world_from_mesh for placed in scene.placed] + [shape.world_from_shape for shape in scene.shapes]
    return zlib.crc32(scene.ambient.tobytes() + np.array(poses).tobytes())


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
