"""One scene as a small USD layer over the base stage. Any USD viewer opens it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from pxr import Gf, Sdf, Usd, Vt

from perception.geometry.camera import Camera
from perception.geometry.poses import rigid, rotation_about_z, rotation_between
from perception.render.replicator import usd_base as base
from perception.scene.assets import Assets
from perception.scene.description import Capacity, Material, Placed, Scene, Shape

GAMMA = 2.2
"""A scene's colours are as a screen shows them, and USD's are linear."""
_APERTURE = 20.955  # Any will do: only its ratio to the focal length counts.
_Values = dict[str, Any]


def _placed(path: str, world_from_prim: np.ndarray) -> _Values:
    return {f"{path}.xformOp:transform": Gf.Matrix4d(world_from_prim.T.tolist())}  # USD's vectors are rows.


def _shown(path: str, shown: bool = True) -> _Values:
    return {f"{path}.visibility": "inherited" if shown else "invisible"}


def _pieces(shape: Shape) -> Iterator[tuple[str, np.ndarray]]:
    """The unit shapes that make it up, and `world_from_unit` of each."""
    pose, (x, y, z) = shape.world_from_shape, shape.half_size
    if shape.kind in ("cylinder", "capsule"):
        yield "cylinder", pose @ np.diag([x, x, z, 1])
    else:
        yield shape.kind, pose @ np.diag([x, y, z, 1])
    if shape.kind == "capsule":
        yield from (("ellipsoid", pose @ rigid(np.eye(3) * x, np.array([0, 0, end]))) for end in (-z, z))


def _gloss(mesh: str, material: Material) -> _Values:
    surface = f"{base.material_path(mesh)}/Surface.inputs"
    # A specular of 0.5 is common plastic, whose index of refraction is 1.5.
    return {f"{surface}:roughness": 1 - material.shininess, f"{surface}:ior": 1 + material.specular}


def _look(mesh: str, material: Material, file: str | None = None) -> _Values:
    path = base.material_path(mesh)
    file = file or (base.WHITE if material.texture is None else base.texture_file(material.texture))
    return _gloss(mesh, material) | {
        f"{path}/Texture.inputs:file": Sdf.AssetPath(file),
        f"{path}/Texture.inputs:scale": Gf.Vec4f(*(material.colour**GAMMA).tolist(), 1),
        f"{path}/Tiles.inputs:scale": Gf.Vec2f(float(material.repeat)),
    }


def _camera(world_from_camera: np.ndarray, lens: Camera) -> _Values:
    return _placed(base.CAMERA, world_from_camera @ np.diag([1, -1, -1, 1])) | {  # USD looks down -z, with y up.
        f"{base.CAMERA}.focalLength": lens.fx * _APERTURE / lens.width,
        f"{base.CAMERA}.horizontalAperture": _APERTURE,
        f"{base.CAMERA}.verticalAperture": _APERTURE * lens.height / lens.width,
    }


class SceneWriter:
    """`gain` is the intensity of a dome under which a surface shows in its own colour."""

    def __init__(self, folder: Path, assets: Assets, domes: np.ndarray, capacity: Capacity, gain: float) -> None:
        base.write_base(folder, assets, domes, capacity)
        self._folder, self._meshes, self._domes, self._gain = folder, assets.meshes, len(domes), gain
        self._capacity, self._slots = capacity, base.slot_counts(capacity.solids) | {"light": capacity.lights}
        self._layer = Sdf.Layer.New(Sdf.FileFormat.FindByExtension("usda"), str(folder / "unsaved.usda"))
        self._layer.subLayerPaths.append(f"./{base.BASE}")
        self._stage = Usd.Stage.Open(self._layer)
        base.set_stage_conventions(self._stage)

    def write(self, scene: Scene, lens: Camera, name: str) -> Path:
        """`lens` is centred and has square pixels, which is all that a plain USD camera can be."""
        values = _camera(scene.world_from_camera, lens)
        # Everything is stated, so that a scene may be copied over whichever came before it.
        for kind, count in self._slots.items():
            for index in range(count):
                values |= _shown(base.slot_path(kind, index), False)
        for seat, mesh in enumerate(self._capacity.seats):
            for own in (False, True)[: 1 + (self._meshes[mesh].colours is not None)]:
                values |= _shown(base.look_path(seat, own), False)
        for seat, placed in zip(self._capacity.seat(scene), scene.placed, strict=True):
            values |= self._seated(seat, placed)
        values |= self._shapes(scene) | self._lights(scene)
        self._stage.RemovePrim("/World")
        for path, value in values.items():
            self._stage.GetAttributeAtPath(path).Set(value)
        self._layer.Export(str(self._folder / name))
        return self._folder / name

    def _seated(self, seat: int, placed: Placed) -> _Values:
        mesh, material, path = (
            self._meshes[placed.mesh],
            placed.material,
            base.look_path(seat, placed.keeps_own_colours),
        )
        pose = placed.world_from_mesh @ rigid(translation=mesh.part.centre)
        values = _shown(path) | _placed(base.slot_path("seat", seat), pose)
        if not placed.keeps_own_colours or mesh.colours is None:
            return values | _look(path, material)
        if mesh.texture is not None:
            return values | _look(path, material, base.own_texture_file(placed.mesh))
        colours = Vt.Vec3fArray.FromNumpy((mesh.colours / 255 * material.colour).clip(0, 1) ** GAMMA)
        return values | _gloss(path, material) | {f"{path}.primvars:displayColor": colours}

    def _shapes(self, scene: Scene) -> _Values:
        values: _Values = {}
        taken = dict.fromkeys(self._slots, 0)
        for shape in scene.shapes:
            for kind, world_from_unit in _pieces(shape):
                path = base.slot_path(kind, taken[kind])
                taken[kind] += 1
                values |= _shown(path) | _placed(path, world_from_unit) | _look(path, shape.material)
        return values

    def _lights(self, scene: Scene) -> _Values:
        def shining(path: str, colour: np.ndarray, gain: float) -> _Values:
            peak = max(float(colour.max()), 1e-9)
            return {
                f"{path}.inputs:color": Gf.Vec3f(*(colour / peak).tolist()),
                f"{path}.inputs:intensity": gain * peak,
            }

        pick, turn = scene.dome
        values = shining(base.DOME, scene.ambient, self._gain) | _placed(base.DOME, rigid(rotation_about_z(turn)))
        values[f"{base.DOME}.inputs:texture:file"] = Sdf.AssetPath(base.dome_file(int(pick * self._domes)))
        for index, light in enumerate(scene.lights):
            path = base.slot_path("light", index)
            # An even dome of radiance 1 sheds pi on a surface.
            values |= _shown(path) | shining(path, light.colour, np.pi * self._gain)
            values |= _placed(path, rigid(rotation_between(np.array([0, 0, -1.0]), light.direction)))
            values[f"{path}.inputs:shadow:enable"] = bool(light.casts_shadow)
        return values
