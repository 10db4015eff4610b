"""Robot models: MJCF and URDF, through MuJoCo."""

from pathlib import Path
from typing import Any
from urllib.parse import unquote
from xml.etree import ElementTree

from perception.console import say
from perception.errors import UserError, require
from perception.formats.files import require_file

_READABLE_MESHES = (".obj", ".stl")
_URDF_SETTINGS = {
    "discardvisual": "false",
    "strippath": "false",
    "balanceinertia": "true",  # Exported URDFs often have links with no mass, or with an impossible inertia.
    "boundmass": "1e-6",
    "boundinertia": "1e-12",
}


def _find_mesh(name: str, urdf: Path) -> Path:
    """A `package://` name is looked for in each folder above the URDF, with and without the package's own name."""
    scheme, _, rest = unquote(name).rpartition("://")
    folder = urdf.absolute().parent
    places = [folder / rest]
    if scheme == "package":
        places = [above / end for above in (folder, *folder.parents) for end in (rest, rest.partition("/")[2])]
    found = next(filter(Path.is_file, places), None)
    if found is None:
        raise UserError(f"{urdf} refers to {name}, which is not there. Keep the file in its package, with its meshes.")
    return found


def _is_readable(shape: ElementTree.Element) -> bool:
    return all(mesh.get("filename", "").lower().endswith(_READABLE_MESHES) for mesh in shape.iter("mesh"))


def _visible_urdf(root: ElementTree.Element, path: Path) -> str:
    """With each link's visual shapes, or else its collision shapes, and with absolute paths."""
    plain = []
    for link in root.findall("link"):
        visual, collision = link.findall("visual"), link.findall("collision")
        usable = bool(visual) and all(map(_is_readable, visual))
        for shape in collision if usable else visual:
            link.remove(shape)
        if visual and not usable:
            require(
                collision, f"{path}: {link.get('name')} has no STL or OBJ mesh. Convert its meshes to one of those."
            )
            plain.append(link)
        for mesh in link.iter("mesh"):
            mesh.set("filename", str(_find_mesh(mesh.get("filename", ""), path)))
    if plain:
        say(f"{len(plain)} link(s) of {path} are drawn in their collision shapes, for lack of STL or OBJ meshes.")
    for settings in root.findall("mujoco"):
        root.remove(settings)
    ElementTree.SubElement(ElementTree.SubElement(root, "mujoco"), "compiler", _URDF_SETTINGS)
    return ElementTree.tostring(root, encoding="unicode")


def read_robot(path: Path) -> Any:
    """A `mujoco.MjModel`, for drawing."""
    import mujoco

    require_file(path)
    require(path.suffix.lower() != ".xacro", f"{path} is a template. Expand it first: xacro {path} > robot.urdf")
    try:
        root = ElementTree.parse(path).getroot()
        if root.tag == "robot":
            return mujoco.MjModel.from_xml_string(_visible_urdf(root, path))
        return mujoco.MjModel.from_xml_path(str(path))
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise UserError(f"{path} is not a valid MJCF or URDF file: {' '.join(str(error).split())}") from error
