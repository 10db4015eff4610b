"""Reads and checks what users add to Replicator's stage: an environment, USD clutter, MDL materials and a hook."""

import ast
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from perception.errors import UserError, require
from perception.formats.files import fingerprint, one_line, read_text
from perception.formats.usd_meshes import read_usd
from perception.geometry.poses import invert, nearest_rotation, rigid, rotation_between, transform
from perception.render.config import ReplicatorConfig
from perception.scene.assets import Assets

if TYPE_CHECKING:
    from pxr import Usd

_USD_SUFFIXES = (".usd", ".usda", ".usdc", ".usdz")
_MDL_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_MDL_MATERIAL = re.compile(r"\bexport\s+material\s+(\w+)\s*\(")
_MAX_MDL_MATERIALS = 256  # RTX compiles each, which takes seconds.


class Payload(NamedTuple):
    """A prim of a user's USD file, which the stage loads as it is."""

    file: Path
    prim: str
    parent_from_file: np.ndarray
    """(4, 4), from the file's own units and axes."""


@dataclass(frozen=True)
class Environment:
    payload: Payload
    distant_lights: list[str]
    """Its dome and distant lights, relative to the payload's prim. They would light every copy of the scene."""
    radius: float
    """Metres from the scene's origin, within which all of it lies."""


class MdlMaterial(NamedTuple):
    file: Path
    name: str


@dataclass(frozen=True)
class UserFiles:
    environment: Environment | None = None
    materials: list[MdlMaterial] = field(default_factory=list)
    hook: Path | None = None

    @property
    def checksum(self) -> str | None:
        """Of the files themselves, without those that they refer to. It is None if there are none."""
        paths = [material.file for material in self.materials]
        paths += [self.environment.payload.file] if self.environment else []
        paths += [self.hook] if self.hook else []
        if not paths:
            return None
        return fingerprint(*(np.fromfile(path, np.uint8) for path in dict.fromkeys(paths)))


def read_user_files(config: ReplicatorConfig) -> UserFiles:
    """Fails now on what Isaac Sim would fail on minutes later, or would leave out in silence."""
    environment = _read_environment(config.environment, config.environment_anchor) if config.environment else None
    materials = [material for path in config.materials for material in _read_materials(path)]
    require(
        len(materials) <= _MAX_MDL_MATERIALS,
        f"replicator.materials has {len(materials)} materials. Give files with at most {_MAX_MDL_MATERIALS}.",
    )
    return UserFiles(environment, materials, _checked_hook(config.hook) if config.hook else None)


def clutter_payloads(assets: Assets) -> dict[int, Payload]:
    """The clutter that came from USD files, by mesh index. Each is placed in its mesh's centred frame."""
    from pxr import UsdGeom

    payloads = {}
    for mesh_index, body in zip(assets.clutter_indices, assets.clutter, strict=True):
        if body.file is None or body.file.suffix.lower() not in _USD_SUFFIXES:
            continue
        stage = _open_stage(body.file)
        part = body.mesh.part
        metres_per_unit = UsdGeom.GetStageMetersPerUnit(stage)
        if not UsdGeom.StageHasAuthoredMetersPerUnit(stage):  # They were then given, or guessed from the size.
            vertices = np.vstack([surface.vertices for surface in read_usd(body.file).surfaces])
            metres_per_unit = np.ptp(part.vertices, axis=0).max() / np.ptp(vertices, axis=0).max()
        centred_from_file = rigid(metres_per_unit * np.eye(3), -part.centre)
        payloads[mesh_index] = Payload(
            body.file.resolve(), str(_root_prim(stage, body.file).GetPath()), centred_from_file
        )
    return payloads


def _open_stage(path: Path) -> "Usd.Stage":
    from pxr import Tf, Usd

    require(path.is_file(), f"{path} is not a file. For an asset on a server, save a copy with Collect Asset.")
    try:
        return Usd.Stage.Open(str(path))
    except Tf.ErrorException as error:
        raise UserError(f"{path} could not be read as USD ({one_line(error)[-200:]}). Save it again.") from error


def _root_prim(stage: "Usd.Stage", path: Path) -> "Usd.Prim":
    """The prim that is loaded. Bindings to materials outside it would be lost, so there can be only one."""
    if stage.GetDefaultPrim():
        return stage.GetDefaultPrim()
    roots = stage.GetPseudoRoot().GetChildren()
    require(len(roots) == 1, f"{path} has no default prim. Put its content under one prim, and make that the default.")
    return roots[0]


def _read_environment(path: Path, anchor: str | None) -> Environment:
    from pxr import Usd, UsdGeom, UsdLux

    stage = _open_stage(path)
    root = _root_prim(stage, path)
    metres_per_unit = UsdGeom.GetStageMetersPerUnit(stage)
    stage_from_anchor = np.eye(4)
    if anchor:
        anchor_prim = UsdGeom.Xformable(stage.GetPrimAtPath(anchor))
        require(anchor_prim, f"{path} has no Xform at {anchor}. Give replicator.environment_anchor a prim's full path.")
        matrix = np.array(anchor_prim.ComputeLocalToWorldTransform(Usd.TimeCode.EarliestTime())).T
        stage_from_anchor = rigid(nearest_rotation(matrix[:3, :3]), matrix[:3, 3])
    up = np.eye(3)["XYZ".index(UsdGeom.GetStageUpAxis(stage))]
    scene_from_anchor = rigid(metres_per_unit * rotation_between(up, np.array([0, 0, 1.0])))
    scene_from_file = scene_from_anchor @ invert(stage_from_anchor)

    bounds = UsdGeom.BBoxCache(Usd.TimeCode.EarliestTime(), ["default", "render"]).ComputeWorldBound(root)
    box = bounds.ComputeAlignedRange()
    # A reference that only Isaac Sim can resolve leaves the box empty here.
    corners = np.zeros((1, 3)) if box.IsEmpty() else np.array([box.GetCorner(index) for index in range(8)])
    radius = float(np.linalg.norm(transform(scene_from_file, corners), axis=1).max())

    distant_lights = [
        str(prim.GetPath().MakeRelativePath(root.GetPath()))
        for prim in Usd.PrimRange(root)
        if prim.IsA(UsdLux.DistantLight) or prim.GetTypeName().startswith("DomeLight")
    ]
    return Environment(Payload(path.resolve(), str(root.GetPath()), scene_from_file), distant_lights, radius)


def _read_materials(path: Path) -> list[MdlMaterial]:
    """Every material that an MDL file exports, or those of all the files below a folder."""
    files = sorted(path.rglob("[!.]*.mdl")) if path.is_dir() else [path]
    materials = []
    for file in files:
        source = _MDL_COMMENT.sub("", read_text(file))
        materials += [MdlMaterial(file.resolve(), name) for name in _MDL_MATERIAL.findall(source)]
    require(materials, f"{path} exports no MDL material. Give replicator.materials .mdl files, or folders of them.")
    return materials


def _checked_hook(path: Path) -> Path:
    """The hook is only parsed here, since it may import what only Isaac Sim has."""
    try:
        ast.parse(read_text(path))
    except SyntaxError as error:
        raise UserError(f"{path}, line {error.lineno}: {error.msg}. Fix the hook.") from error
    return path.resolve()
