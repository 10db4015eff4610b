"""All that keeps the files, config keys and names of earlier releases working.

Config keys have two spellings. Code, messages and the manual use the current one. Stored files keep the one that
format version 1 was released with, and users may write either.

The `upgrade_*` functions fill in what files from earlier releases lack, so that no other module has to.
"""

from collections.abc import Mapping
from typing import Any

from perception.errors import require

RENAMED_KEYS = {
    "render": {"looks": "appearances"},
    "view": {
        "look_share": "crop_prob",
        "look_span": "crop_span",
        "look_shift": "crop_shift",
        "find_span": "detection_span",
        "find_shift": "detection_shift",
    },
    "part": {"absent_share": "absent_prob", "repaint_share": "repaint_prob"},
    "bin": {"share": "prob"},
    "robot": {"share": "prob"},
    "clutter": {"occluded_share": "occlusion_prob"},
    "lights": {"shadow_share": "shadow_prob"},
    "materials": {"textured_share": "texture_prob", "background_textured_share": "background_texture_prob"},
    "augment": {"blur_share": "blur_prob", "jpeg_share": "jpeg_prob"},
    "photos": {
        "most": "max_photos",
        "background_share": "background_prob",
        "occluder_share": "occluder_prob",
        "decoy_share": "hard_negative_prob",
        "self_labelled_share": "pseudo_label_prob",
        "labelled_share": "labelled_prob",
        "unseen_views": "unseen_view_prob",
        "learnt_look_share": "learned_texture_prob",
        "surveys": "pseudo_label_rounds",
        "control": "source_only_warm_up",
    },
    "CycleGAN": {"share": "prob", "most_movement": "max_movement"},
    "policy": {"cell": "workcell", "sight_frames": "perception_noise_frames"},
    "ppo": {"arms": "num_envs", "steps_per_iteration": "num_steps_per_env", "discount": "gamma"},
    "ranges": {"gain": "kp"},
    "servo": {"gain": "kp", "speed_gain": "kd"},
}
"""By config section: each stored key, and its current name."""

_STORED_KEYS = {
    section: {current: stored for stored, current in keys.items()} for section, keys in RENAMED_KEYS.items()
}

_SECTION_OF_CLASS = {
    "RenderConfig": "render",
    "ViewRanges": "view",
    "PartRanges": "part",
    "BinRanges": "bin",
    "RobotRanges": "robot",
    "ClutterRanges": "clutter",
    "LightRanges": "lights",
    "MaterialRanges": "materials",
    "AugmentConfig": "augment",
    "PhotoConfig": "photos",
    "PolicyConfig": "policy",
    "PPOConfig": "ppo",
    "Ranges": "ranges",
    "ServoConfig": "servo",
}

_FOREIGN_SECTIONS = ("trainer", "home")  # Their keys are Lightning's, and the user's joint names.

DANN_DISCRIMINATOR = "critic"
CYCLEGAN_GENERATORS = "painters"
CYCLEGAN_DISCRIMINATORS = "critics"
"""These three are the names under which checkpoints store those submodules."""

EARLIER_ACTION_DELAYS = ((0.0, 0.04), (0.0, 0.08))
"""Seconds, oldest first. The default ranges with which stored policy trainings began, and which they keep."""

EARLIER_SIMULATION = {
    "task": {"actions": "relative"},
    "workcell": {"servo": "file"},
    "randomization": {"ranges": {"action_delay": list(EARLIER_ACTION_DELAYS[-1])}},
}
"""The earlier defaults of a policy's config, which stored runs and the `-v0` Gymnasium environments keep."""

EARLIER_CRITIC_WARM_UP = 20
"""The iterations for which a pretrained actor was frozen, however short its training. Stored trainings keep them."""

_KEYS_ADDED_AFTER_CALIBRATE = (
    "scene.pixels",
    "scene.bin",
    "scene.robot",
    "scene.part.instances",
    "scene.part.spacing",
    "scene.part.metal_prob",
    "scene.view.overhead_deg",
    "scene.clutter.meshes",
    "scene.clutter.target_prob",
    "scene.shading",
    "augment.vignetting",
    "augment.lens_blur",
    "augment.contact_shadow",
)


def section_of(config_class: type) -> str:
    """The section of RENAMED_KEYS that holds a config class's own keys, or "" if none was renamed."""
    return _SECTION_OF_CLASS.get(config_class.__name__, "")


def current_keys(values: Mapping[str, Any], section: str = "") -> dict[str, Any]:
    """Nested config values in either spelling, with the current keys. `section` names their top level."""
    return _rename_keys(values, section, RENAMED_KEYS)


def stored_keys(values: Mapping[str, Any], section: str = "") -> dict[str, Any]:
    """Nested config values in either spelling, with the keys that files store."""
    return _rename_keys(values, section, _STORED_KEYS)


def stored_key(key: str, section: str) -> str:
    return _STORED_KEYS.get(section, {}).get(key, key)


def current_key_path(path: str, section: str = "") -> str:
    """A dotted key such as `data.photos.surveys`, in the current spelling."""
    names = []
    for key in path.split("."):
        section = RENAMED_KEYS.get(section, {}).get(key, key)
        names.append(section)
    return ".".join(names)


def _rename_keys(values: Mapping[str, Any], section: str, table: Mapping[str, Mapping[str, str]]) -> dict[str, Any]:
    renamed = {}
    spelling_used: dict[str, str] = {}
    for key, value in values.items():
        name = table.get(section, {}).get(key, key)
        require(name not in renamed, f"{spelling_used.get(name)} and {key} are two names of one key. Keep one.")
        spelling_used[name] = key
        renamed[name] = _rename_below(value, _subsection(values, section, key), table)
    return renamed


def _subsection(values: Mapping[str, Any], section: str, key: str) -> str | None:
    """The section that `values[key]` is, or None where its keys are not this package's."""
    if section == "actuators":
        return "servo"
    if key == "init_args":
        class_path = str(values.get("class_path", ""))
        is_ours = class_path.startswith("perception.") or "." not in class_path
        return class_path.rpartition(".")[2] if is_ours else None
    if key in _FOREIGN_SECTIONS:
        return None
    return RENAMED_KEYS.get(section, {}).get(key, key)


def _rename_below(value: Any, section: str | None, table: Mapping[str, Mapping[str, str]]) -> Any:
    if section is None:
        return value
    if isinstance(value, Mapping):
        return _rename_keys(value, section, table)
    if isinstance(value, list):
        return [_rename_below(item, section, table) for item in value]
    return value


def upgrade_checkpoint(checkpoint: dict[str, Any]) -> dict[str, Any]:
    if checkpoint["kind"] == "encoder":
        _upgrade_encoder_blueprint(checkpoint)
    if checkpoint["kind"] != "policy":
        return checkpoint
    if "encoder" in checkpoint.get("in_loop", {}):
        _upgrade_encoder_blueprint(checkpoint["in_loop"]["encoder"])
    checkpoint["config"].setdefault("cell", {}).setdefault("servo", "file")
    # A policy with no stored workcell is for the built-in arm, and one with no bounds was never randomized.
    added = dict.fromkeys(("teacher", "bounds", "cell", "robot_sha256"))
    critic_warm_up = dict.fromkeys(("teacher", "policy"), EARLIER_CRITIC_WARM_UP)
    return {"earlier_success": {}, "critic_warm_up": critic_warm_up, **added, **checkpoint}


def _upgrade_encoder_blueprint(checkpoint: dict[str, Any]) -> None:
    blueprint = checkpoint.get("encoder", {})
    blueprint.setdefault("more_parts", [])
    blueprint.setdefault("estimator", _first_estimator_settings())


def _first_estimator_settings() -> dict[str, Any]:
    return {"version": 1, "distance_scales": []}


def upgrade_model_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    """Of encoder.onnx or policy.onnx."""
    added: dict[str, Any] = {}
    if metadata["kind"] == "encoder":
        added = {"object_ids": [metadata.get("object_id")], "more_meshes": [], "estimator": _first_estimator_settings()}
    elif metadata["kind"] == "policy":
        added = {
            "sliding_joints": [],
            "table_height": None,
            "camera_link": None,
            "cell": None,
            "ranges": None,
            "sight": {},
            "usual_features": [],
        }
    return added | metadata


def upgrade_dataset_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The render config in a dataset's manifest, with the current keys."""
    return {"appearances": 1} | current_keys(config, "render")


def earlier_render_defaults(stored_config: Mapping[str, Any]) -> dict[str, Any]:
    """The render keys that a dataset's stored config lacks, with the values that draw its frames as they were drawn."""
    if "shading" in stored_config.get("scene", {}):
        return {}
    return {
        "scene": {
            "view": {"overhead_deg": 90.0},
            "part": {"metal_prob": 0.0},
            "shading": {"ambient_occlusion": [0.0, 0.0], "exposure": None},
        },
        "replicator": {"tiles": 1, "views": 1},
    }


def earlier_policy_defaults(run_config: Mapping[str, Any]) -> dict[str, Any]:
    """The `policy` keys whose defaults have changed since the run with this stored config was begun."""
    earlier = EARLIER_SIMULATION | {"ppo": {"critic_warm_up": EARLIER_CRITIC_WARM_UP}}
    if "observation" not in run_config:
        return earlier
    # Once such a run has been resumed, its config has every current key, and these values among its overrides.
    return _common_values(earlier, current_keys(run_config.get("policy", {}), "policy"))


def _common_values(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    """The nested keys that have the same value in both."""
    common = {}
    for key, value in first.items():
        other = second.get(key)
        if value == other:
            common[key] = value
        elif isinstance(value, Mapping) and isinstance(other, Mapping) and (below := _common_values(value, other)):
            common[key] = below
    return common


def upgrade_run_metrics(metrics: dict[str, Any]) -> dict[str, Any]:
    """Of metrics.json."""
    if scores := metrics.get("policy"):
        scores.setdefault("randomized", False)
        if "aim" not in scores:
            scores["aim"] = f"ends within {scores['tolerance_m'] * 100:g} cm"
    if training := metrics.get("policy_training"):
        training.setdefault("earlier_success", {})
    return metrics


def upgrade_outcomes(outcomes: dict[str, Any], grasps: bool) -> dict[str, Any]:
    """Of outcomes.json. `grasps` says whether the task moves the part."""
    # The earliest files hold only the part's last pose, which is also its first unless the task moves the part.
    for attempt in outcomes["attempts"]:
        attempt.setdefault("first_base_from_part", None if grasps else attempt["base_from_part"])
    return {"policy_sha256": None} | outcomes


def without_later_defaults(values: Mapping[str, Any], defaults: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """`calibrate`'s settings as its study name hashes them, in the stored spelling.

    Keys that its first release lacked count only when they are set, so that the searches of that release resume.
    """
    kept = {}
    for key, value in values.items():
        if prefix + key in _KEYS_ADDED_AFTER_CALIBRATE and value == defaults[key]:
            continue
        is_section = isinstance(value, Mapping)
        kept[key] = without_later_defaults(value, defaults[key], f"{prefix}{key}.") if is_section else value
    return kept
