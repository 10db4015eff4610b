"""The schema of a run's metrics.json, and its reader.

The keys are part of the stored format. Where one is not the field's usual term, its docstring gives that term.
The results of `perception.evaluate` are described in `perception.evaluate.results`.
"""

from pathlib import Path
from typing import Final, Literal, NotRequired, cast

from pydantic import TypeAdapter, ValidationError

# Before Python 3.12, pydantic validates only this TypedDict.
from typing_extensions import TypedDict

from perception.errors import UserError
from perception.evaluate.results import DeploymentComparison, Gap, PolicyScores, SceneScores, Sweep
from perception.evaluate.state_scores import StateScores
from perception.formats.files import check_version, expecting, read_json
from perception.formats.migrations import upgrade_run_metrics
from perception.formats.model_metadata import StoredConfig

FORMAT_VERSION = 1

REAL_CAMERA: Final = "camera"
SIMULATED_CAMERA: Final = "simulated stand-in"
"""These two are the stored values of `UnlabelledEvaluation.source`."""

_EXPECTED_CONTENT = "what `sim2real run` wrote"


class RunInputs(TypedDict):
    """The camera and the photos when the run began, so that a resumed run can notice a change."""

    camera: StoredConfig
    photos: int
    photo_bytes: int


class TrainingCandidate(TypedDict):
    """A checkpoint that model selection considered, copied from the encoder's choice.json."""

    step: int
    source_only: bool
    """Whether it had been trained on no real photo."""
    score: float | None
    """The mean label-free score, or None if there were no photos to score it on."""
    chosen: bool


class TrainingSummary(TypedDict):
    """Of the encoder's training."""

    frames: int
    """The number of rendered training images."""
    steps: int
    planned_steps: int
    """More than `steps` if training diverged, or was stopped to end on time."""
    diverged: bool
    candidates: list[TrainingCandidate]
    """In the order of their steps."""


class PoseExample(TypedDict):
    """A photo that the report shows with its estimated pose, or in a pixel run with its keypoints."""

    name: str
    confidence: float | None
    """None if the part was not detected."""
    picture: str
    """A file in the run's pictures folder."""


class CoverageExample(TypedDict):
    """A photo's crop that the report shows beside its nearest render."""

    name: str
    remoteness: float
    """Its feature distance to the nearest renders, over the usual distance between neighbouring renders."""
    picture: str
    """A file in the run's pictures folder."""


class UnlabelledEvaluation(TypedDict):
    """What can be measured without labels: how often the part is detected, and the domain gap."""

    source: Literal["camera", "simulated stand-in"]
    """Whether the photos are from a real camera, or from the held-out simulated camera."""
    count: int
    found: int
    """The number of photos in which the part was detected."""
    median_confidence: float
    """In a pixel run, confidence is the presence of the part's keypoint."""
    distance_scale: NotRequired[float]
    """The encoder's factor on distances from colour alone, if the photos' depth showed a scale error."""
    poses: NotRequired[list[PoseExample]]
    """The least confident first. Files of the first release lack it."""
    gap: dict[str, Gap]
    """Renders (A) against the photos or their crops (B), by the network's name. Empty if it could not be measured."""
    adaptation: NotRequired[dict[str, Gap]]
    """The gap in the encoder's standardized features: "before" adaptation, if that checkpoint exists, and "after"."""
    least_covered: NotRequired[list[CoverageExample]]
    """The crops that are furthest from any render, the furthest first."""


class PolicyTraining(TypedDict):
    success_percent: list[float]
    """For each iteration of PPO, with exploration noise."""
    earlier_success: dict[str, list[float]]
    """Likewise for each phase that came before PPO, such as "teacher" and "imitation", in order."""


class TransferRow(TypedDict):
    """One result in simulation, and the same result as it was measured on a labelled scene or an arm."""

    sim: float
    real: float
    relative_gap: float | None
    """(sim - real) / sim, or None where `sim` is 0."""
    similarity: float
    """1 - |sim - real| / max(sim, real)."""


class Transfer(TypedDict):
    """How well the results in simulation predict the measured ones."""

    results: dict[str, TransferRow]
    """By the result's key, such as "success_percent" or "add_recall"."""
    reality_gap_index: float | None
    scores: dict[str, float]
    """From 0 to 1, for those of "task", "pose", "paths" and "features" that were measured."""
    overall: float
    """The weighted mean of `scores`."""


class RunMetrics(TypedDict):
    """metrics.json. A stage's key is absent until that stage is done."""

    format_version: int
    seconds: dict[str, float]
    """The time that each finished stage took, by its name. A stage that is listed here is done."""
    version: NotRequired[str]
    """Of this package."""
    cores: NotRequired[int]
    observation: NotRequired[Literal["pose", "pixels"]]
    """Earlier releases lack it, and ran only with poses."""
    part: NotRequired[str]
    """A description of each part's mesh, for people to read."""
    inputs: NotRequired[RunInputs]
    sha256: NotRequired[dict[str, str]]
    """The checksum of each ONNX file that the results are of, by its name."""
    training: NotRequired[TrainingSummary]
    photos: NotRequired[UnlabelledEvaluation]
    stand_in_scene: NotRequired[SceneScores]
    """On labelled frames from the held-out simulated camera."""
    held_out_frames: NotRequired[StateScores]
    """What a pixel run has in its place."""
    policy_training: NotRequired[PolicyTraining]
    policy: NotRequired[PolicyScores]
    sweep: NotRequired[Sweep]
    labelled_scene: NotRequired[SceneScores]
    """On the user's labelled scene. The `report` command adds this and the next three."""
    labelled_frames: NotRequired[StateScores]
    """What a pixel run has in its place: on the user's folder with a labels.csv."""
    deployment: NotRequired[DeploymentComparison]
    transfer: NotRequired[Transfer]


def is_pixel_run(metrics: RunMetrics) -> bool:
    return metrics.get("observation") == "pixels"


def has_labelled_scores(metrics: RunMetrics) -> bool:
    """Whether the encoder has been scored on labels that the user gave."""
    return "labelled_scene" in metrics or "labelled_frames" in metrics


def read_metrics(path: Path) -> RunMetrics:
    """Reads and validates the metrics.json of a run, finished or not. Keys that the schema lacks are kept."""
    metrics = read_json(path)
    with expecting(path, _EXPECTED_CONTENT):
        check_version(path, metrics.get("format_version"), FORMAT_VERSION)
        metrics = upgrade_run_metrics(metrics)
    try:
        # Pydantic's own copy is discarded, because it drops unknown keys and reorders the others.
        TypeAdapter(RunMetrics).validate_python(metrics, strict=True)
    except ValidationError as error:
        raise UserError(f"{path} {_first_problem(error)}. It must hold {_EXPECTED_CONTENT}.") from error
    return cast(RunMetrics, metrics)


def _first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    key = ".".join(str(name) for name in problem["loc"])
    if problem["type"] == "missing":
        return f"lacks the key '{key}'"
    return f"has a wrong value for {key} ({problem['msg']})"
