"""Robot models: MJCF and URDF, through MuJoCo."""

from pathlib import Path
from typing import Any
from urllib.parse import unquote
from xml.etree import ElementTree

from perception.console import say
from perception.errors import UserError, require
from perception.formats.files import require_file, write_bytes

_READABLE_MESHES = (".obj", ".stl")
_COLLISION_GROUP = 3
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


def _loadable_urdf(root: ElementTree.Element, path: Path, whole: bool) -> str:
    """With each link's visual shapes, or else its collision shapes, and with absolute paths."""
    to_stored = []
    for link in root.findall("link"):
        visual, collision = link.findall("visual"), link.findall("collision")
        usable = bool(visual) and all(map(_is_readable, visual))
        for shape in collision if usable else visual:
            if not (whole and usable and _is_readable(shape)):
                link.remove(shape)
        if visual and not usable:
            require(
                collision, f"{path}: {link.get('name')} has no STL or OBJ mesh. Convert its meshes to one of those."
            )
            to_stored.append(link)
        for mesh in link.iter("mesh"):
            mesh.set("filename", str(_find_mesh(mesh.get("filename", ""), path)))
    if to_stored:
        say(f"{len(to_stored)} link(s) of {path} are drawn in their collision shapes, for lack of STL or OBJ meshes.")
    for settings in root.findall("mujoco"):
        root.remove(settings)
    chosen = _URDF_SETTINGS | {"fusestatic": "false" if whole else "true"}
    ElementTree.SubElement(ElementTree.SubElement(root, "mujoco"), "compiler", chosen)
    return ElementTree.tostring(root, encoding="unicode")


def _urdf_spec(root: ElementTree.Element, path: Path, whole: bool) -> Any:
    import mujoco

    spec = mujoco.MjSpec.from_string(_loadable_urdf(root, path, whole))
    for body in spec.bodies:
        if not all(geom.contype for geom in body.geoms):
            for geom in (geom for geom in body.geoms if geom.contype):
                geom.group = _COLLISION_GROUP
    coupled = {equality.name1 for equality in spec.equalities}
    for joint in root.findall("joint") if whole else []:
        mimic, name = joint.find("mimic"), joint.get("name")
        if mimic is not None and joint.get("type") != "fixed" and name not in coupled:
            equality = spec.add_equality(type=mujoco.mjtEq.mjEQ_JOINT, name1=name, name2=mimic.attrib["joint"])
            equality.data[:5] = float(mimic.get("offset", 0)), float(mimic.get("multiplier", 1)), 0, 0, 0
    return spec


def read_robot(path: Path, whole: bool = False) -> tuple[Any, Any]:
    """A `mujoco.MjSpec` and its `MjModel`. A URDF is read for drawing only, unless `whole`."""
    import mujoco

    require_file(path)
    require(path.suffix.lower() != ".xacro", f"{path} is a template. Expand it first: xacro {path} > robot.urdf")
    try:
        root = ElementTree.parse(path).getroot()
        spec = _urdf_spec(root, path, whole) if root.tag == "robot" else mujoco.MjSpec.from_file(str(path))
        return spec, spec.compile()
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise UserError(f"{path} is not a valid MJCF or URDF file: {' '.join(str(error).split())}") from error


def write_robot(path: Path, spec: Any, source: Path | None = None) -> None:
    """As MJCF. It refers to the meshes and textures of the file `source` where they are."""
    spec.compile()
    root = ElementTree.fromstring(spec.to_xml())
    if source is not None:
        compiler = root.find("compiler")
        compiler = ElementTree.SubElement(root, "compiler") if compiler is None else compiler
        for key in ("meshdir", "texturedir"):
            compiler.set(key, str((source.parent / getattr(spec, key)).resolve()))
    write_bytes(path, ElementTree.tostring(root) + b"\n")
