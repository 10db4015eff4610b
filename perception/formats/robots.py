"""Reads robot models from MJCF, URDF, xacro and robot YAML files, and writes them as MJCF, through MuJoCo."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from xml.etree import ElementTree

from perception.errors import UserError, require
from perception.formats.files import one_line, require_file, sha256, write_bytes
from perception.formats.link_meshes import convert_mesh, embed_surfaces
from perception.formats.robot_assemblies import ASSEMBLY_SUFFIXES, Argument, Assembly, attach_gripper, read_assembly
from perception.formats.ros_packages import expand_xacro
from perception.formats.urdf import urdf_spec

if TYPE_CHECKING:
    from mujoco import MjModel, MjSpec


class RobotFile(NamedTuple):
    """A robot's editable description, and the model that it compiles to."""

    spec: "MjSpec"
    model: "MjModel"


def read_robot(path: Path, whole: bool = False) -> RobotFile:
    """Reads an MJCF, URDF or xacro file, or a robot YAML file that names them.

    By default a URDF is read only for rendering. With `whole`, it also keeps what simulation needs: its collision
    shapes, its fixed links and its mimic joints.
    """
    assembly = _as_assembly(path)
    if assembly.gripper is None:
        spec = _read_spec(assembly.arm, assembly.arguments, assembly.packages, whole)
    else:
        # The flange is a fixed link.
        spec = _read_spec(assembly.arm, assembly.arguments, assembly.packages, whole=True)
        gripper = _read_spec(assembly.gripper, assembly.gripper_arguments, assembly.packages, whole=True)
        _make_asset_paths_absolute(spec, assembly.arm)
        _make_asset_paths_absolute(gripper, assembly.gripper)
        with _reporting_errors(path):
            attach_gripper(spec, gripper, assembly)
    with _reporting_errors(path):
        return RobotFile(spec, spec.compile())


def robot_checksum(path: Path) -> str:
    """The SHA-256 of a robot's file. That of a robot YAML file also covers the files that it names."""
    assembly = _as_assembly(path)
    if assembly.arm == path:
        return sha256(path)
    checksums = [sha256(file) for file in (path, assembly.arm, assembly.gripper) if file]
    return hashlib.sha256("".join(checksums).encode()).hexdigest()


def write_robot(path: Path, spec: "MjSpec", source: Path | None = None) -> None:
    """Writes MJCF. If `spec` was read from the file `source`, the result refers to that file's meshes and textures."""
    spec.compile()
    root = ElementTree.fromstring(spec.to_xml())
    if source is not None:
        folder = _as_assembly(source).arm.parent
        compiler = root.find("compiler")
        if compiler is None:
            compiler = ElementTree.SubElement(root, "compiler")
        compiler.set("meshdir", str((folder / spec.meshdir).resolve()))
        compiler.set("texturedir", str((folder / spec.texturedir).resolve()))
    write_bytes(path, ElementTree.tostring(root) + b"\n")


def _as_assembly(path: Path) -> Assembly:
    require_file(path)
    return read_assembly(path) if path.suffix.lower() in ASSEMBLY_SUFFIXES else Assembly(path)


@contextmanager
def _reporting_errors(path: Path) -> Iterator[None]:
    """MuJoCo's errors name the cause and the element."""
    try:
        yield
    except (LookupError, ValueError) as error:
        cause = one_line(error).removeprefix("XML ").removeprefix("Error: ").rstrip(".")
        raise UserError(f"MuJoCo cannot load {path}: {cause}. Correct that in the file.") from error


def _read_spec(path: Path, arguments: Mapping[str, Argument], packages: Sequence[Path], whole: bool) -> "MjSpec":
    import mujoco

    root = _parse(path)
    is_xacro = path.suffix.lower() == ".xacro" or any("xacro}" in element.tag for element in root.iter())
    if is_xacro:
        texts = {name: _as_xacro_text(value) for name, value in arguments.items()}
        root = expand_xacro(root, path, texts, packages)
    require(is_xacro or not arguments, f"{path} is not a xacro file, so it takes no arguments. Leave them out.")

    with _reporting_errors(path):
        if root.tag == "robot":
            return urdf_spec(root, path, whole, packages)
        require(
            root.tag == "mujoco",
            f"{path} starts with <{root.tag}>, where URDF has <robot> and MJCF has <mujoco>. Give one of those.",
        )
        require(not is_xacro, f"{path} is a template of MJCF. Expand it first: xacro {path} > robot.xml")
        spec = mujoco.MjSpec.from_file(str(path))
        _convert_meshes(spec, path)
        return spec


def _parse(path: Path) -> ElementTree.Element:
    require_file(path)
    try:
        return ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise UserError(f"{path} is not well-formed XML: {error}. Fix that, or give an MJCF or URDF file.") from error


def _as_xacro_text(value: Argument) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _convert_meshes(spec: "MjSpec", mjcf: Path) -> None:
    """Embeds those of an MJCF's meshes that MuJoCo cannot read. It reports the missing ones itself."""
    for mesh in spec.meshes:
        path = mjcf.parent / spec.meshdir / mesh.file
        surfaces = convert_mesh(path) if path.is_file() else None
        if surfaces:
            embed_surfaces(mesh, surfaces)


def _make_asset_paths_absolute(spec: "MjSpec", path: Path) -> None:
    """So that two files' assets can be in one model, and in the MJCF that is written of it."""
    for assets, folder in ((spec.meshes, spec.meshdir), (spec.textures, spec.texturedir)):
        for asset in assets:
            if asset.file:
                asset.file = str((path.parent / folder / asset.file).resolve())
