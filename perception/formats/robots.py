"""Reads robot models from MJCF and URDF files, and writes them as MJCF, through MuJoCo."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import unquote
from xml.etree import ElementTree

from perception.console import say
from perception.errors import UserError, require
from perception.formats.files import one_line, require_file, write_bytes

if TYPE_CHECKING:
    from mujoco import MjModel, MjSpec

_READABLE_MESH_SUFFIXES = (".obj", ".stl")
_COLLISION_GROUP = 3  # The geom group in which MuJoCo models usually keep the shapes that are not drawn.
_URDF_COMPILER_SETTINGS = {
    "discardvisual": "false",
    "strippath": "false",
    "balanceinertia": "true",  # Exported URDFs often have links with no mass, or with an impossible inertia.
    "boundmass": "1e-6",
    "boundinertia": "1e-12",
}


class RobotFile(NamedTuple):
    """A robot's editable description, and the model that it compiles to."""

    spec: "MjSpec"
    model: "MjModel"


def read_robot(path: Path, whole: bool = False) -> RobotFile:
    """Reads an MJCF or URDF file.

    By default a URDF is read only for rendering. With `whole`, it also keeps what simulation needs: its collision
    shapes, its fixed links and its mimic joints.
    """
    import mujoco

    require_file(path)
    require(path.suffix.lower() != ".xacro", f"{path} is a template. Expand it first: xacro {path} > robot.urdf")
    try:
        root = ElementTree.parse(path).getroot()
        is_urdf = root.tag == "robot"
        spec = _urdf_spec(root, path, whole) if is_urdf else mujoco.MjSpec.from_file(str(path))
        return RobotFile(spec, spec.compile())
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise UserError(f"{path} is not a valid MJCF or URDF file: {one_line(error)}") from error


def write_robot(path: Path, spec: "MjSpec", source: Path | None = None) -> None:
    """Writes MJCF. If `spec` was read from the file `source`, the result refers to that file's meshes and textures."""
    spec.compile()
    root = ElementTree.fromstring(spec.to_xml())
    if source is not None:
        compiler = root.find("compiler")
        if compiler is None:
            compiler = ElementTree.SubElement(root, "compiler")
        compiler.set("meshdir", str((source.parent / spec.meshdir).resolve()))
        compiler.set("texturedir", str((source.parent / spec.texturedir).resolve()))
    write_bytes(path, ElementTree.tostring(root) + b"\n")


def _urdf_spec(root: ElementTree.Element, path: Path, whole: bool) -> "MjSpec":
    import mujoco

    _prepare_links(root, path, keep_collisions=whole)
    _replace_compiler_settings(root, fuse_fixed_links=not whole)
    spec = mujoco.MjSpec.from_string(ElementTree.tostring(root, encoding="unicode"))
    _hide_collision_geoms(spec)
    if whole:
        _couple_mimic_joints(spec, root)
    return spec


def _prepare_links(root: ElementTree.Element, path: Path, keep_collisions: bool) -> None:
    """Leaves each link its visual shapes, or else its collision shapes, and makes their meshes' paths absolute."""
    fallback_count = 0
    for link in root.findall("link"):
        visuals = link.findall("visual")
        collisions = link.findall("collision")
        if visuals and all(_is_readable(shape) for shape in visuals):
            unwanted = [shape for shape in collisions if not (keep_collisions and _is_readable(shape))]
        else:
            unwanted = visuals
            if visuals:
                require(
                    collisions,
                    f"{path}: {link.get('name')} has no STL or OBJ mesh. Convert its meshes to one of those.",
                )
                fallback_count += 1
        for shape in unwanted:
            link.remove(shape)
        for mesh in link.iter("mesh"):
            mesh.set("filename", str(_find_mesh(mesh.get("filename", ""), path)))
    if fallback_count:
        say(f"{fallback_count} link(s) of {path} are drawn in their collision shapes, for lack of STL or OBJ meshes.")


def _is_readable(shape: ElementTree.Element) -> bool:
    """Whether MuJoCo can load a visual or collision element."""
    return all(mesh.get("filename", "").lower().endswith(_READABLE_MESH_SUFFIXES) for mesh in shape.iter("mesh"))


def _find_mesh(name: str, urdf: Path) -> Path:
    """A `package://` name is searched for in each folder above the URDF, with and without the package's own name."""
    scheme, _, relative_path = unquote(name).rpartition("://")
    urdf_folder = urdf.absolute().parent
    if scheme == "package":
        _, _, path_in_package = relative_path.partition("/")
        candidates = []
        for folder in (urdf_folder, *urdf_folder.parents):
            candidates += [folder / relative_path, folder / path_in_package]
    else:
        candidates = [urdf_folder / relative_path]
    for path in candidates:
        if path.is_file():
            return path
    raise UserError(f"{urdf} refers to {name}, which is not there. Keep the file in its package, with its meshes.")


def _replace_compiler_settings(root: ElementTree.Element, fuse_fixed_links: bool) -> None:
    for extension in root.findall("mujoco"):
        root.remove(extension)
    settings = _URDF_COMPILER_SETTINGS | {"fusestatic": "true" if fuse_fixed_links else "false"}
    extension = ElementTree.SubElement(root, "mujoco")
    ElementTree.SubElement(extension, "compiler", settings)


def _hide_collision_geoms(spec: "MjSpec") -> None:
    """Only in bodies that have visual geoms, which are those that collide with nothing."""
    for body in spec.bodies:
        collision_geoms = [geom for geom in body.geoms if geom.contype]
        has_visual_geoms = len(collision_geoms) < len(body.geoms)
        if has_visual_geoms:
            for geom in collision_geoms:
                geom.group = _COLLISION_GROUP


def _couple_mimic_joints(spec: "MjSpec", root: ElementTree.Element) -> None:
    """Adds an equality constraint for each of the URDF's mimic joints that has none."""
    import mujoco

    already_coupled = {equality.name1 for equality in spec.equalities}
    for joint in root.findall("joint"):
        name = joint.get("name")
        mimic = joint.find("mimic")
        if mimic is None or joint.get("type") == "fixed" or name in already_coupled:
            continue
        equality = spec.add_equality(type=mujoco.mjtEq.mjEQ_JOINT, name1=name, name2=mimic.attrib["joint"])
        offset = float(mimic.get("offset", 0))
        multiplier = float(mimic.get("multiplier", 1))
        equality.data[:5] = (offset, multiplier, 0, 0, 0)  # The coefficients of a quartic in the other joint.
