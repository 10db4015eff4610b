"""Builds config dataclasses from YAML files and KEY=VALUE overrides, and turns them back into plain values.

yaml and pydantic are imported only when they are used, because the runtime must work without them.
"""

import dataclasses
import difflib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, get_args, get_origin, get_type_hints

from perception.errors import UserError, require
from perception.formats.files import check_version, one_line, read_text, write_bytes
from perception.formats.migrations import current_keys, section_of, stored_key, stored_keys

if TYPE_CHECKING:
    import yaml

ConfigT = TypeVar("ConfigT")

FORMAT_VERSION = 1

_MAX_YAML_LEVELS = 32
_MAX_YAML_VALUES = 100_000
_MAX_YAML_CHARACTERS = 20 * _MAX_YAML_VALUES


def copy_shipped_configs(folder: Path) -> Iterator[tuple[Path, bool]]:
    """Copies the package's example configs into `folder`, but keeps any that is there already.

    Yields each config's path in `folder`, and whether it was written.
    """
    package = Path(__file__).parents[1]
    shipped = package / "shipped_configs"
    if not shipped.is_dir():  # This is a source checkout, and not an installed wheel.
        shipped = package.parent / "configs"
    for source in sorted(shipped.glob("*.yaml")):
        destination = folder / source.name
        is_new = not destination.exists()
        if is_new:
            write_bytes(destination, source.read_bytes())
        yield destination, is_new


def parse_yaml(text: str, source: str) -> Any:
    """Parses YAML safely, and refuses repeated keys and huge documents. `source` names the text in messages."""
    try:
        import yaml
    except ImportError as error:
        raise UserError(f"{source} is YAML, which needs PyYAML. Install it, or give JSON.") from error

    require(len(text) < _MAX_YAML_CHARACTERS, f"{source} is too long to be a config or a camera. Check the path.")
    try:
        _check_yaml_nodes(yaml.compose(text, yaml.SafeLoader), source)
        return yaml.safe_load(text)
    except RecursionError as error:
        raise _too_deep(source) from error
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{source} is not valid YAML: {one_line(error)}. Fix that line.") from error


def _check_yaml_nodes(root: "yaml.Node | None", source: str) -> None:
    """An alias is counted each time that it is used, since a few lines of them can expand to billions of values."""
    import yaml

    value_count = 0

    def check(node: yaml.Node | None, level: int) -> None:
        nonlocal value_count
        value_count += 1
        if level > _MAX_YAML_LEVELS:
            raise _too_deep(source)
        if value_count > _MAX_YAML_VALUES:
            raise UserError(f"{source} has over {_MAX_YAML_VALUES:,} values. Give a config or a camera.")

        if isinstance(node, yaml.SequenceNode):
            for item in node.value:
                check(item, level + 1)
        elif isinstance(node, yaml.MappingNode):
            keys = set()
            for key_node, value_node in node.value:
                key = str(key_node.value)
                # PyYAML would silently let the last of two equal keys win.
                require(key not in keys, f"{source}: the key {key} is given twice. Merge the two.")
                keys.add(key)
                check(value_node, level + 1)

    check(root, 0)


def _too_deep(source: str) -> UserError:
    return UserError(f"{source} is nested over {_MAX_YAML_LEVELS} levels deep. Flatten it.")


def read_yaml(path: Path) -> dict[str, Any]:
    """Reads a config file. Its `format_version`, which users may leave out, is checked and removed."""
    values = parse_yaml(read_text(path), str(path)) or {}
    require(isinstance(values, dict), f"{path} must hold `key: value` lines.")
    check_version(path, values.pop("format_version", 1), FORMAT_VERSION)
    return values


def to_yaml(values: Mapping[str, Any]) -> str:
    """The text of a config file, which starts with its `format_version`."""
    import yaml

    return yaml.safe_dump({"format_version": FORMAT_VERSION, **values}, sort_keys=False, default_flow_style=None)


def write_yaml(path: Path, values: Mapping[str, Any]) -> None:
    write_bytes(path, to_yaml(values).encode())


def to_dict(config: Any) -> dict[str, Any]:
    """Converts a config dataclass to dicts, lists, numbers and strings, with the keys that users are shown."""
    return json.loads(json.dumps(dataclasses.asdict(config), default=str))


def to_stored(config: Any) -> dict[str, Any]:
    """Like `to_dict`, with the keys that files store."""
    return stored_keys(to_dict(config), section_of(type(config)))


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of `base` with `changes` applied. Nested mappings are merged key by key, and other values replaced."""
    result = dict(base)
    for key, value in changes.items():
        both_are_nested = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        result[key] = merged(base[key], value) if both_are_nested else value
    return result


def changed(base: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """The fewest changes with which `merged` turns `base` into `values`."""
    changes = {}
    for key, value in values.items():
        if value != base[key]:
            changes[key] = changed(base[key], value) if isinstance(value, Mapping) else value
    return changes


def build(kind: type[ConfigT], values: object, source: str, prefix: str = "") -> ConfigT:
    """Makes a config dataclass from plain values, and checks their keys and types.

    Args:
        kind: The dataclass. If it has a `variant` method, that chooses among a family of dataclasses by the values.
        values: A nested mapping of what differs from the defaults. Keys may be in the current or the stored spelling.
        source: Names the values in messages, such as by their file.
        prefix: The dotted path to this config within a larger one, such as "scene.view.", for messages.
    """
    if not isinstance(values, Mapping):
        raise UserError(f"{source}: {prefix.rstrip('.')} must hold `key: value` lines, not {values!r}.")
    if hasattr(kind, "variant"):
        kind = kind.variant(values)  # type: ignore[attr-defined]
    field_types = get_type_hints(kind)
    section = section_of(kind)

    arguments: dict[str, object] = {}
    for key, value in _with_current_keys(values, section, source).items():
        if key not in field_types:
            fix = _suggest_key(key, list(field_types), prefix, section)
            raise UserError(f"{source}: unknown key {prefix}{key}. {fix}")
        field_type = field_types[key]
        if isinstance(field_type, type) and dataclasses.is_dataclass(field_type):
            arguments[key] = build(field_type, value, source, f"{prefix}{key}.")
        elif (item_type := _dataclass_of_items(field_type)) and isinstance(value, list | tuple):
            items = [build(item_type, item, source, f"{prefix}{key}.{index}.") for index, item in enumerate(value)]
            arguments[key] = tuple(items)
        else:
            with _naming_the_key(source, prefix, section):
                arguments[key] = _validated(key, value, field_type)
    with _naming_the_key(source, prefix, section):
        return kind(**arguments)


def _dataclass_of_items(field_type: Any) -> type[object] | None:
    """For a field of the type `tuple[SomeDataclass, ...]`, that dataclass."""
    if get_origin(field_type) is not tuple:
        return None
    item_type = get_args(field_type)[0]
    return item_type if isinstance(item_type, type) and dataclasses.is_dataclass(item_type) else None


def _suggest_key(unknown_key: object, known_keys: list[str], prefix: str, section: str) -> str:
    """A typo may be of either spelling of a key. The suggestion is always the current one."""
    key_of_spelling = {stored_key(key, section): key for key in known_keys} | {key: key for key in known_keys}
    similar = difflib.get_close_matches(str(unknown_key).lower(), key_of_spelling, n=1)
    if similar:
        return f"Did you mean {prefix}{key_of_spelling[similar[0]]}?"
    return f"The keys are {', '.join(known_keys)}."


def _validated(key: str, value: object, field_type: Any) -> Any:
    """Converts a value to its field's type, such as a list to a tuple or a string to a path."""
    from pydantic import TypeAdapter, ValidationError

    try:
        return TypeAdapter(field_type).validate_python(value)
    except ValidationError as error:
        raise UserError(f"{key} is {value!r}. {error.errors()[0]['msg']}.") from error


@contextmanager
def _naming_the_key(source: str, prefix: str, section: str) -> Iterator[None]:
    """Completes an error message that starts with a key, with the source and the key's whole path.

    A key that has two spellings is also given in the other one, which may be the one in the user's file.
    """
    try:
        yield
    except UserError as error:
        message = f"{source}: {prefix}{error}"
        key = str(error).split()[0]
        other_spelling = stored_key(key, section)
        if other_spelling != key:
            message += f" The key is also called {other_spelling}."
        raise UserError(message) from error


def _with_current_keys(values: Mapping[str, Any], section: str, source: str) -> dict[str, Any]:
    try:
        return current_keys(values, section)
    except UserError as error:
        raise UserError(f"{source}: {error}") from error


def load_config(
    kind: type[ConfigT],
    path: Path | None,
    overrides: Sequence[str] = (),
    flags: Mapping[str, Any] | None = None,
    defaults: Mapping[str, Any] | None = None,
) -> ConfigT:
    """Builds the dataclass `kind` from a command's sources of settings, as `load_values` merges them."""
    values = load_values(path, overrides, flags, defaults, section_of(kind))
    return build(kind, values, str(path) if path else "the command line")


def load_values(
    path: Path | None,
    overrides: Sequence[str] = (),
    flags: Mapping[str, Any] | None = None,
    defaults: Mapping[str, Any] | None = None,
    section: str = "",
) -> dict[str, Any]:
    """Merges the defaults, the file, the overrides and the flags, so that the later ones win. Keys become current.

    Args:
        path: A config file, or None.
        overrides: The values of `--set`, each as `a.b=value` with the value in YAML.
        flags: The values of the command's own flags. None stands for a flag that was not given.
        defaults: The command's changes to the dataclass's defaults.
        section: Names the values' top level, as in `migrations.current_keys`.
    """
    values = current_keys(defaults or {}, section)
    if path:
        values = merged(values, _with_current_keys(read_yaml(path), section, str(path)))
    for override in overrides:
        values = merged(values, _with_current_keys(_parse_override(override), section, f"--set {override}"))
    given_flags = {key: value for key, value in (flags or {}).items() if value is not None}
    return merged(values, current_keys(given_flags, section))


def _parse_override(override: str) -> dict[str, Any]:
    """Turns "a.b=1" into {"a": {"b": 1}}."""
    require("=" in override, f"--set {override} has no value. Write it as KEY=VALUE.")
    dotted_key, _, text = override.partition("=")
    nested = parse_yaml(text, f"--set {override}")
    for key in reversed(dotted_key.split(".")):
        nested = {key: nested}
    return nested


def check_bounds(config: object, low: float, high: float, *names: str) -> None:
    """Checks that each named field lies from `low` to `high`. A field is a number, a (start, end) range, or None."""
    allowed = f"at least {low:g}" if high == math.inf else f"between {low:g} and {high:g}"
    for name in names:
        value = getattr(config, name)
        if value is None:
            continue
        start, end = value if isinstance(value, tuple) else (value, value)
        if start > end:
            raise UserError(f"{name} is {[start, end]}. Put the lower value first.")
        require(low <= start and end <= high, f"{name} is {value}. It must be {allowed}.")
