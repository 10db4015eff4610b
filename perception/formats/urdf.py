"""Turns a parsed URDF into MuJoCo's editable description, with its meshes found and its mimic joints coupled."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote
from xml.etree import ElementTree

from perception.console import say
from perception.errors import UserError, require
from perception.formats.link_meshes import LINK_MESH_SUFFIXES, Surface, convert_mesh, embed_surfaces
from perception.formats.ros_packages import PACKAGE_FIX, find_package, missing_package

if TYPE_CHECKING:
    from mujoco import MjSpec

_COLLISION_GROUP = 3  # The geom group in which MuJoCo models usually keep the shapes that are not drawn.
_COMPILER_SETTINGS = {
    "discardvisual": "false",
    "strippath": "false",
    "balanceinertia": "true",  # Exported URDFs often have links with no mass, or with an impossible inertia.
    "boundmass": "1e-6",
    "boundinertia": "1e-12",
}


class _Meshes:
    """The meshes of a URDF. MuJoCo tells meshes apart by their files' stems, so each is given a stem of its own."""

    def __init__(self) -> None:
        self._sources: dict[str, Path | list[Surface]] = {}
        self._names: dict[tuple[Path, int | None], str] = {}
        self._surfaces: dict[Path, list[Surface] | None] = {}

    def surfaces(self, path: Path) -> list[Surface] | None:
        """As `convert_mesh`, which runs once for each file."""
        if path not in self._surfaces:
            self._surfaces[path] = convert_mesh(path)
        return self._surfaces[path]

    def placeholder(self, path: Path, surface_index: int | None = None) -> str:
        """The file name to give MuJoCo for the whole mesh at `path`, or for one of its surfaces."""
        key = (path, surface_index)
        if key not in self._names:
            name = f"{path.stem}.stl"
            if name in self._sources:
                name = f"{path.stem}_mesh{len(self._sources)}_.stl"
            surfaces = self.surfaces(path)
            if surfaces and surface_index is not None:
                surfaces = [surfaces[surface_index]]
            self._names[key] = name
            self._sources[name] = surfaces or path
        return self._names[key]

    def fill(self, spec: "MjSpec") -> None:
        """Replaces each placeholder in `spec` with its file or its surfaces."""
        import mujoco

        colliding_meshes = {geom.meshname for geom in spec.geoms if geom.contype}
        for mesh in spec.meshes:
            source = self._sources[mesh.file]
            if isinstance(source, Path):
                mesh.file = str(source)
                continue
            embed_surfaces(mesh, source)
            if mesh.name not in colliding_meshes:
                mesh.inertia = mujoco.mjtMeshInertia.mjMESH_INERTIA_SHELL  # One colour's surface encloses no volume.


def urdf_spec(root: ElementTree.Element, path: Path, whole: bool, packages: Sequence[Path]) -> "MjSpec":
    """`root` is that of the file at `path`, and is changed. `whole` is as for `read_robot`."""
    import mujoco

    require(
        root.find("link") is not None,
        f"{path} has no links. If it only defines macros, give the file that uses them, often NAME.urdf.xacro.",
    )
    resolve_meshes(root, path, packages, keep_collisions=whole)
    meshes = _Meshes()
    for link in root.findall("link"):
        _insert_placeholders(link, meshes)
    _replace_compiler_settings(root, fuse_fixed_links=not whole)
    spec = mujoco.MjSpec.from_string(ElementTree.tostring(root, encoding="unicode"))
    meshes.fill(spec)
    _hide_collision_geoms(spec)
    if whole:
        _couple_mimic_joints(spec, root, path)
    return spec


def resolve_meshes(root: ElementTree.Element, path: Path, packages: Sequence[Path], keep_collisions: bool) -> None:
    """Leaves each link its visual shapes, or else its collision shapes, and makes their meshes' paths absolute."""
    fallback_count = 0
    for link in root.findall("link"):
        visuals = link.findall("visual")
        collisions = link.findall("collision")
        if visuals and all(_is_usable(shape, path, packages) for shape in visuals):
            unwanted = [shape for shape in collisions if not (keep_collisions and _is_usable(shape, path, packages))]
        elif collisions:
            unwanted = visuals
            fallback_count += bool(visuals)
        else:
            unwanted = []
        for shape in unwanted:
            link.remove(shape)
        for mesh in link.iter("mesh"):
            mesh.set("filename", str(_require_mesh(mesh.get("filename", ""), path, packages)))
    if fallback_count:
        say(
            f"{fallback_count} link(s) of {path} are drawn in their collision shapes, because their visual meshes are "
            "missing or are not STL, OBJ or DAE."
        )


def _is_usable(shape: ElementTree.Element, urdf: Path, packages: Sequence[Path]) -> bool:
    """Whether to keep a visual or collision element. People often leave out the large DAE files, and keep the STL."""
    for mesh in shape.iter("mesh"):
        name = mesh.get("filename", "")
        if not name.lower().endswith(LINK_MESH_SUFFIXES):
            return False
        if name.lower().endswith(".dae") and _find_mesh(name, urdf, packages) is None:
            return False
    return True


def _require_mesh(name: str, urdf: Path, packages: Sequence[Path]) -> Path:
    require(
        name.lower().endswith(LINK_MESH_SUFFIXES),
        f"{urdf} refers to {name or 'a mesh with no filename'}, which is not STL, OBJ or DAE. Convert it to one.",
    )
    path = _find_mesh(name, urdf, packages)
    if path is not None:
        return path
    package = missing_package(name)
    if package:
        raise UserError(f"{urdf} needs the ROS package {package}. {PACKAGE_FIX}")
    raise UserError(f"{urdf} refers to {name}, which is not there. Keep the file in its package, with its meshes.")


def _find_mesh(name: str, urdf: Path, packages: Sequence[Path]) -> Path | None:
    """A `package://` name that is in no package is searched for in each folder above the URDF."""
    scheme, _, relative_path = unquote(name).replace("\\", "/").rpartition("://")
    urdf_folder = urdf.absolute().parent
    if scheme == "package":
        package_name, _, path_in_package = relative_path.partition("/")
        package = find_package(package_name, urdf, packages)
        candidates = [package / path_in_package] if package else []
        for folder in (urdf_folder, *urdf_folder.parents):
            candidates += [folder / relative_path, folder / path_in_package]
    else:
        candidates = [urdf_folder / relative_path]
    return next((path for path in candidates if path.is_file()), None)


def _insert_placeholders(link: ElementTree.Element, meshes: _Meshes) -> None:
    """A visual whose mesh has colours of its own becomes one visual for each colour."""
    for shape in list(link):
        mesh = shape.find("geometry/mesh")
        if mesh is None:
            continue
        path = Path(mesh.attrib["filename"])
        surfaces = meshes.surfaces(path) or []
        if shape.tag != "visual" or not any(surface.colour for surface in surfaces):
            mesh.set("filename", meshes.placeholder(path))
            continue
        link.remove(shape)
        shape.attrib.pop("name", None)
        for index, surface in enumerate(surfaces):
            placeholder = meshes.placeholder(path, index)
            mesh.set("filename", placeholder)
            visual = copy.deepcopy(shape)
            if surface.colour:
                for material in visual.findall("material"):
                    visual.remove(material)
                material = ElementTree.SubElement(visual, "material", name=placeholder)
                ElementTree.SubElement(material, "color", rgba=" ".join(map(str, (*surface.colour, 1))))
            link.append(visual)


def _replace_compiler_settings(root: ElementTree.Element, fuse_fixed_links: bool) -> None:
    for extension in root.findall("mujoco"):
        root.remove(extension)
    settings = _COMPILER_SETTINGS | {"fusestatic": "true" if fuse_fixed_links else "false"}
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


def _couple_mimic_joints(spec: "MjSpec", root: ElementTree.Element, path: Path) -> None:
    """Adds an equality constraint for each of the URDF's mimic joints that has none."""
    import mujoco

    already_coupled = {equality.name1 for equality in spec.equalities}
    for joint in root.findall("joint"):
        name = joint.get("name")
        mimic = joint.find("mimic")
        if mimic is None or joint.get("type") == "fixed" or name in already_coupled:
            continue
        leader = mimic.get("joint", "")
        require(spec.joint(leader), f"{path}: {name} mimics '{leader}', which is not a moving joint. Correct the name.")
        equality = spec.add_equality(type=mujoco.mjtEq.mjEQ_JOINT, name1=name, name2=leader)
        offset = float(mimic.get("offset", 0))
        multiplier = float(mimic.get("multiplier", 1))
        equality.data[:5] = (offset, multiplier, 0, 0, 0)  # The coefficients of a quartic in the other joint.
