"""The check that stored work is resumed with the settings that it began with."""

from collections.abc import Mapping
from typing import Any

from perception.errors import require
from perception.formats.migrations import current_keys


def differences(old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = "") -> list[str]:
    """One phrase for each value of `old` that has changed. Keys that a later release added do not count."""
    found = []
    for key, before in old.items():
        after = new.get(key)
        if isinstance(before, Mapping) and isinstance(after, Mapping):
            found += differences(before, after, f"{prefix}{key}.")
        elif before == after:
            continue
        elif str(key).endswith("_sha256"):
            found.append(f"the {key.removesuffix('_sha256')} is another")
        else:
            found.append(f"{prefix}{key} was {before}, now {after}")
    return found


def require_same_settings(
    stored: Mapping[str, Any], wanted: Mapping[str, Any], *, subject: str, fix: str, section: str = ""
) -> None:
    """Raises a UserError that lists every change.

    Args:
        stored: Nested settings that the work began with. Keys may be in either spelling, on both sides.
        wanted: The settings of the present command.
        subject: How the message starts, such as "runs/part was started".
        fix: The message's last sentence.
        section: Names the settings' top level, as in `migrations.RENAMED_KEYS`.
    """
    changes = differences(current_keys(stored, section), current_keys(wanted, section))
    require(not changes, f"{subject} with other settings: {'; '.join(changes)}. {fix}")
