"""YAML files and KEY=VALUE overrides, checked against config dataclasses."""

import dataclasses
import difflib
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

from perception.errors import UserError, require
from perception.formats.files import check_version, read_text, write_bytes
from perception.formats.migrations import current_keys, section_of, stored_key, stored_keys

T = TypeVar("T")
FORMAT_VERSION = 1
_MAX_LEVELS, _MAX_VALUES = 32, 100_000


def copy_shipped_configs(folder: Path) -> Iterator[tuple[Path, bool]]:
    """Yields each config's path in `folder`, and whether it was written: one that exists is kept."""
    in_wheel = Path(__file__).parents[1] / "shipped_configs"
    for source in sorted((in_wheel if in_wheel.is_dir() else in_wheel.parents[1] / "configs").glob("*.yaml")):
        missing = not (folder / source.name).exists()
        if missing:
            write_bytes(folder / source.name, source.read_bytes())
        yield folder / source.name, missing


def parse_yaml(text: str, source: str) -> Any:
    try:
        import yaml
    except ImportError as error:
        raise UserError(f"{source} is YAML, which needs PyYAML. Install it, or give JSON.") from error
    too_deep, visited = f"{source} is nested over {_MAX_LEVELS} levels deep. Flatten it.", itertools.count()

    def check(node: yaml.Node | None, level: int) -> None:
        """An alias counts each time that it is used, since a few lines of them can stand for billions of values."""
        require(level <= _MAX_LEVELS, too_deep)
        require(next(visited) < _MAX_VALUES, f"{source} has over {_MAX_VALUES:,} values. Give a config or a camera.")
        seen = set()
        for item in node.value if isinstance(node, yaml.CollectionNode) else []:
            if isinstance(node, yaml.MappingNode):  # YAML lets the last of two equal keys win, silently.
                require(
                    str(item[0].value) not in seen, f"{source}: the key {item[0].value} is given twice. Merge the two."
                )
                seen.add(str(item[0].value))
            check(item[1] if isinstance(node, yaml.MappingNode) else item, level + 1)

    require(len(text) < 20 * _MAX_VALUES, f"{source} is too long to be a config or a camera. Check the path.")
    try:
        check(yaml.compose(text, yaml.SafeLoader), 0)
        return yaml.safe_load(text)
    except RecursionError as error:
        raise UserError(too_deep) from error
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{source} is not valid YAML: {' '.join(str(error).split())}. Fix that line.") from error


def read_yaml(path: Path) -> dict[str, Any]:
    values = parse_yaml(read_text(path), str(path)) or {}
    require(isinstance(values, dict), f"{path} must hold `key: value` lines.")
    check_version(path, values.pop("format_version", 1), FORMAT_VERSION)
    return values


def to_yaml(values: Mapping[str, Any]) -> str:
    import yaml

    return yaml.safe_dump({"format_version": FORMAT_VERSION, **values}, sort_keys=False, default_flow_style=None)


def write_yaml(path: Path, values: Mapping[str, Any]) -> None:
    write_bytes(path, to_yaml(values).encode())


def to_dict(config: Any) -> dict[str, Any]:
    """A config dataclass as dicts, lists, numbers and strings, with the keys that users are shown."""
    return json.loads(json.dumps(dataclasses.asdict(config), default=str))


def to_stored(config: Any) -> dict[str, Any]:
    """As `to_dict`, with the keys that files store."""
    return stored_keys(to_dict(config), section_of(type(config)))


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, value in changes.items():
        both_nested = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        result[key] = merged(base[key], value) if both_nested else value
    return result


def changed(base: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """The least that `merged` needs to turn `base` into `values`."""
    return {
        key: changed(base[key], value) if isinstance(value, Mapping) else value
        for key, value in values.items()
        if value != base[key]
    }


def build(kind: type[T], values: object, source: str, prefix: str = "") -> T:
    """The dataclass `kind` with `values` in place of its defaults. `source` names them in messages."""
    from pydantic import TypeAdapter, ValidationError

    if not isinstance(values, Mapping):
        raise UserError(f"{source}: {prefix.rstrip('.')} must hold `key: value` lines, not {values!r}.")
    if hasattr(kind, "variant"):  # A family of dataclasses, among which one of the keys chooses.
        kind = kind.variant(values)  # type: ignore[attr-defined]
    hints = get_type_hints(kind)
    arguments = {}
    section = section_of(kind)
    for key, value in _with_current_keys(values, section, source).items():
        if key not in hints:
            near = difflib.get_close_matches(str(key).lower(), hints, 1)
            fix = f"Did you mean {prefix}{near[0]}?" if near else f"The keys are {', '.join(hints)}."
            raise UserError(f"{source}: unknown key {prefix}{key}. {fix}")
        hint = hints[key]
        if isinstance(hint, type) and dataclasses.is_dataclass(hint):
            arguments[key] = build(hint, value, source, f"{prefix}{key}.")
            continue
        try:
            arguments[key] = TypeAdapter(hint).validate_python(value)
        except ValidationError as error:
            problem = f"{key} is {value!r}. {error.errors()[0]['msg']}."
            raise UserError(f"{source}: {prefix}{_with_older_name(problem, section)}") from error
    try:
        return kind(**arguments)
    except UserError as error:
        raise UserError(f"{source}: {prefix}{_with_older_name(str(error), section)}") from error


def _with_current_keys(values: Mapping[str, Any], section: str, source: str) -> dict[str, Any]:
    try:
        return current_keys(values, section)
    except UserError as error:
        raise UserError(f"{source}: {error}") from error


def _with_older_name(problem: str, section: str) -> str:
    """A message that starts with a renamed key also gives the other name, which may be the one in the user's file."""
    key = problem.split()[0]
    older_name = stored_key(key, section)
    return problem if older_name == key else f"{problem} The key is also called {older_name}."


def load_config(
    kind: type[T],
    path: Path | None,
    overrides: Sequence[str] = (),
    flags: Mapping[str, Any] | None = None,
    defaults: Mapping[str, Any] | None = None,
) -> T:
    """Defaults, then the file, then each `a.b=value` override, then the flags that are not None."""
    values = load_values(path, overrides, flags, defaults, section_of(kind))
    return build(kind, values, str(path) if path else "the command line")


def load_values(
    path: Path | None,
    overrides: Sequence[str] = (),
    flags: Mapping[str, Any] | None = None,
    defaults: Mapping[str, Any] | None = None,
    section: str = "",
) -> dict[str, Any]:
    """What `load_config` builds from, with the current keys. `section` is as in `migrations.current_keys`."""
    values = current_keys(defaults or {}, section)
    if path:
        values = merged(values, _with_current_keys(read_yaml(path), section, str(path)))
    for override in overrides:
        key, equals, text = override.partition("=")
        require(equals, f"--set {override} has no value. Write it as KEY=VALUE.")
        change = parse_yaml(text, f"--set {override}")
        for name in reversed(key.split(".")):
            change = {name: change}
        values = merged(values, _with_current_keys(change, section, f"--set {override}"))
    given_flags = {key: value for key, value in (flags or {}).items() if value is not None}
    return merged(values, current_keys(given_flags, section))


def check_bounds(config: object, low: float, high: float, *names: str) -> None:
    """Each named field, a number or a (low, high) range, must lie within the bounds. None passes."""
    for name in names:
        value = getattr(config, name)
        if value is None:
            continue
        first, last = value if isinstance(value, tuple) else (value, value)
        require(not first > last, f"{name} is {[first, last]}. Put the lower value first.")
        allowed = f"at least {low:g}" if high == float("inf") else f"between {low:g} and {high:g}"
        require(low <= first and last <= high, f"{name} is {value}. It must be {allowed}.")
