"""Finds ROS packages and expands xacro files, without a ROS installation."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from xml.etree import ElementTree

from perception.errors import UserError
from perception.formats.files import one_line

PACKAGE_FIX = "Put that package beside the robot's own, or list its folder under `packages` in a robot YAML file."

_MISSING_PACKAGE = re.compile(r"/no-package/(\w+)")


def find_package(name: str, referrer: Path, folders: Sequence[Path] = ()) -> Path | None:
    """The folder of the package that the file `referrer` names, or None.

    The package is one of `folders` or lies directly in one. After them come the folders above `referrer`, and those
    of a ROS workspace that has been sourced.
    """
    for folder in (*folders, *referrer.resolve().parents, *_sourced_folders()):
        for candidate in (folder, *_folders_with_manifests(folder)):
            if _declared_name(candidate) == name:
                return candidate
        if os.path.isdir(folder / name):  # noqa: PTH112  # Unlike pathlib, it takes a folder that may not be read.
            return folder / name
    return None


def _sourced_folders() -> Iterator[Path]:
    for prefix in filter(None, os.environ.get("AMENT_PREFIX_PATH", "").split(os.pathsep)):
        yield Path(prefix) / "share"
    for folder in filter(None, os.environ.get("ROS_PACKAGE_PATH", "").split(os.pathsep)):
        yield Path(folder)


def _folders_with_manifests(folder: Path) -> list[Path]:
    return sorted(manifest.parent for manifest in folder.glob("*/package.xml"))


def _declared_name(folder: Path) -> str | None:
    """The name in a folder's package.xml. A clone's folder is often named after its repository instead."""
    try:
        return ElementTree.parse(folder / "package.xml").findtext("name", "").strip()
    except (OSError, ElementTree.ParseError):
        return None


def missing_package(text: str) -> str | None:
    """The name of the package that `expand_xacro` could not find, if `text` holds a path in one."""
    match = _MISSING_PACKAGE.search(text)
    return match[1] if match else None


@contextmanager
def _finding_packages(find: Callable[[str], str]) -> Iterator[None]:
    """Has xacro's `$(find NAME)` call `find`. It has no hook for that, and would ask ROS."""
    from xacro import substitution_args

    original = substitution_args._eval_find
    try:
        substitution_args._eval_find = substitution_args._eval_dict["find"] = find
        yield
    finally:
        substitution_args._eval_find = substitution_args._eval_dict["find"] = original


def expand_xacro(
    root: ElementTree.Element, path: Path, arguments: Mapping[str, str], folders: Sequence[Path]
) -> ElementTree.Element:
    """Expands the xacro file at `path`, which `root` was parsed from. `folders` are as for `find_package`."""
    import xacro

    def find(name: str) -> str:
        # Descriptions also name their controllers' packages, which do not matter until a file in one is opened.
        return str(find_package(name, path, folders) or f"/no-package/{name}")

    declared = [element.get("name", "") for element in root.iter() if element.tag.endswith("}arg")]
    hint = f" Its arguments, which a robot YAML file sets, are {', '.join(declared)}." if declared else ""
    for name in arguments:
        if declared and name not in declared:
            raise UserError(f"{path} has no argument {name}.{hint}")

    with _finding_packages(find):
        try:
            document = xacro.process_file(str(path.absolute()), mappings=dict(arguments))
        except Exception as error:  # The file's own Python expressions can raise anything.
            package = missing_package(str(error))
            if package:
                raise UserError(f"{path} needs the ROS package {package}. {PACKAGE_FIX}") from error
            raise UserError(f"{path} could not be expanded: {one_line(error).rstrip('.')}.{hint}") from error
    return ElementTree.fromstring(document.toxml())
