"""Checks that a run's folder is new, or was begun with the same settings."""

from dataclasses import asdict, replace

from perception.console import say
from perception.data.photos import list_adaptation_photos
from perception.errors import require
from perception.formats.configs import load_config, merged, read_yaml, to_stored
from perception.formats.files import visible_entries
from perception.formats.migrations import earlier_policy_defaults
from perception.formats.settings import differences, require_same_settings
from perception.geometry.camera import Camera
from perception.pipeline.config import RunConfig
from perception.pipeline.folder import CONFIG_FILE, HELD_OUT_FOLDER, RunFolder
from perception.pipeline.run_state import RunState
from perception.pipeline.stage_configs import resolved_settings
from perception.report.schema import RunInputs


def with_earlier_defaults(run: RunFolder) -> RunFolder:
    """The run with the defaults of the release that began its folder. A new run is returned as it is."""
    path = run / CONFIG_FILE
    if not path.is_file():
        return run
    policy = merged(earlier_policy_defaults(read_yaml(path)), run.config.policy)
    return RunFolder(run.root, replace(run.config, policy=policy))


def with_stored_counts(run: RunFolder) -> RunFolder:
    """The run with the counts that were planned when its folder was begun. A new run is returned as it is."""
    path = run / CONFIG_FILE
    if not path.is_file():
        other_files = [entry for entry in visible_entries(run.root) if entry.name != HELD_OUT_FOLDER]
        require(not other_files, f"{run.root} holds other files. Give an empty or new folder with --out.")
        return run
    stored_config = load_config(RunConfig, path)
    stored = with_earlier_defaults(RunFolder(run.root, stored_config))
    given_counts = {name: count for name, count in asdict(run.config.counts).items() if count is not None}
    counts = replace(stored_config.counts, **given_counts)
    resumed = RunFolder(run.root, replace(run.config, counts=counts))
    require_same_settings(
        resolved_settings(stored),
        resolved_settings(resumed),
        subject=f"{run.root} was started",
        fix="Choose another --out.",
    )
    say(f"Resuming {run.root}.")
    return resumed


def warn_of_changed_inputs(run: RunFolder, camera: Camera, state: RunState) -> None:
    """The config only names the photos and the camera file, so a change in their content is noticed here."""
    paths = list_adaptation_photos(run.photos)
    current: RunInputs = {
        "camera": to_stored(camera),
        "photos": len(paths),
        "photo_bytes": sum(path.stat().st_size for path in paths),
    }
    changes = differences(state.metrics.setdefault("inputs", current), current)
    if changes:
        say(f"Since the run began: {'; '.join(changes)}. Finished stages are not redone for that: use another --out.")
