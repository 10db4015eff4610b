"""The results of evaluation, as `--json` and a run's metrics.json store them.

The keys are part of the stored format. Where one is not the field's usual term, its docstring gives that term.
"""

from typing import Final, Literal, NotRequired

# Before Python 3.12, pydantic validates only this TypedDict.
from typing_extensions import TypedDict

RENDERED_FRAMES: Final = "rendered frames"
"""The value of `Sweep.sight` for a pixel policy."""


class DetectionScores(TypedDict):
    """In percent. Unlike the recalls, these fall with each wrong estimate."""

    add_precision: float | None
    """Of the estimates, those that are right by ADD(-S). None if there are no estimates."""
    box_map: float
    """COCO's mAP of amodal boxes."""
    mask_map: float | None
    """COCO's mAP of visible masks. None if the scene lacks some."""


class SceneScores(TypedDict):
    """An encoder's accuracy on a labelled BOP scene. Recalls are in percent of all targets, found or not."""

    object_id: int
    lies_on_object: NotRequired[int | None]
    """The id of another labelled object on which most estimates lie, which suggests a wrong `--object-id`."""
    targets: int
    """The number of labelled instances that are visible enough to count."""
    found: int
    """The number of targets that were matched with an estimate."""
    add_recall: float
    """By ADD, or by ADD-S for a symmetric part."""
    mssd_recall: float
    mspd_recall: float
    median_rotation_deg: float | None
    """This and the next two are errors over the matched targets, and None if there are none."""
    mean_rotation_deg: float | None
    median_translation_m: float | None
    silhouette_iou: float
    """The mean IoU of the mesh's silhouettes at the estimated and the true pose."""
    mask_iou: float
    mask_kind: Literal["visible", "silhouette"]
    """Whether `mask_iou` compares with the scene's visible masks, or repeats `silhouette_iou` for lack of them."""
    detection: NotRequired[DetectionScores]
    """Files of the first release lack this and the next."""
    fitted_to_depth: NotRequired[int]
    """The number of estimates that used the scene's depth images."""

    object_ids: NotRequired[list[int]]
    """This and the next two are only for an encoder that reports every instance."""
    reported: NotRequired[int]
    """The number of estimates, matched or not."""
    foreground_iou: NotRequired[float | None]
    """The mean IoU of the predicted foreground with the union of the visible masks."""

    scene: NotRequired[str]
    """The path that the user gave to `report --scene`."""


class SuccessRate(TypedDict):
    success_percent: float
    interval_95: list[float]
    """The two ends of Wilson's 95% confidence interval, in percent."""


class EpisodeScores(SuccessRate):
    median_distance_m: float
    """From the goal, at the end of an episode."""


class ParameterSweep(TypedDict):
    """A policy's success while one randomization parameter is held at each of several values."""

    range: list[float]
    """The two ends of the range that the policy was trained on."""
    values: list[float]
    success_percent: list[float]
    """One for each of `values`."""
    breaks_below: float | None
    """The first value, going down from the training range, at which success is under half its usual rate."""
    breaks_above: float | None
    """Likewise, going up."""


class Sweep(TypedDict):
    """A policy's robustness to each randomization parameter."""

    sight: str
    """What the policy read: "measured errors", which means the perception noise model, or `RENDERED_FRAMES`."""
    episodes: int
    """For each value of each parameter."""
    success_percent: float
    """The usual rate, with every parameter in its training range."""
    parameters: dict[str, ParameterSweep]
    """By the parameter's stored name: `kp` is stored as `gain`."""


class RuntimeScores(EpisodeScores):
    """A policy's success through the tracker and the safety filter."""

    held_percent: float
    """Of the control steps, those in which the arm was held still."""
    limited_percent: float
    """Likewise, those in which a limit changed the policy's targets."""
    safety_stops: dict[str, int]
    """The number of episodes that each message ended."""


class PolicyScores(EpisodeScores):
    """A policy's success in simulation, with rendered frames and the encoder in the loop."""

    task: str
    aim: str
    """What counts as success, in words, such as "ends within 3 cm"."""
    camera: str
    """It is "simulated stand-in", which means the held-out simulated camera."""
    randomized: bool
    """Whether the dynamics were randomized."""
    episodes: int
    tolerance_m: float | None
    camera_hz: float
    with_other_episodes_frames: EpisodeScores
    """A control, in which the policy is shown another episode's frames. A policy that uses its camera fails it."""
    sweep: NotRequired[Sweep]
    """Added by the `evaluate` command. A run stores its sweep beside these scores."""
    simulator: NotRequired[str]
    """Its name, if it is not MuJoCo."""
    in_mujoco: NotRequired[EpisodeScores]
    """With another simulator: the same episodes in MuJoCo."""
    runtime: NotRequired[RuntimeScores]


class ReplayScores(EpisodeScores):
    """A policy's success with a simulated arm, when its camera frames are labelled real photos."""

    task: str
    aim: str
    photos: int
    lies_on_object: int | None
    """As in `SceneScores`."""
    table_error_m: float
    """The standard deviation of the table's height, which is estimated from the other labelled objects."""
    without_table: EpisodeScores
    """An ablation, in which estimates are not projected onto the table."""
    with_photos_shuffled: EpisodeScores
    """A control, in which the policy is shown another photo."""


class PixelReplayScores(EpisodeScores):
    """A pixel policy's success with a simulated arm that is drawn over labelled real photos."""

    task: str
    aim: str
    photos: int
    with_photos_shuffled: EpisodeScores
    """A control, in which the arm is drawn over another photo."""


class Distances(TypedDict):
    """Between two samples of feature vectors."""

    frechet: float
    kid: float
    mmd: float
    mmd_p_value: float


class SubsampleDistances(Distances):
    n: int
    """The size of each of the two samples."""


class Gap(Distances):
    """The domain gap between two sets of images, A and B, in one network's features."""

    features: str
    """The network's name."""
    n_a: int
    n_b: int
    fid: float | None
    """The Fréchet distance again if the features are Inception's, since only then is it FID."""
    reality_gap_index: NotRequired[float | None]
    """The mean difference of a feature, in B's standard deviations. Files of the first release lack it."""
    matched: SubsampleDistances
    """A against B, at the sample size of `floor`."""
    floor: SubsampleDistances
    """One half of B against the other, which is what sampling noise alone gives."""


class PairedMeasure(TypedDict):
    """One measure of the tool's path, over attempts and their paired rollouts."""

    sim: float
    """The median over the paired rollouts."""
    real: float
    """The median over the attempts."""
    wilcoxon_p: float


class DeploymentComparison(TypedDict):
    """Attempts on an arm, against paired rollouts: simulated episodes with the part where the robot saw it."""

    simulated: bool
    """Whether the deployed arm was itself simulated."""
    attempts: int
    judged: int
    """The number of attempts whose outcome is known."""
    success_percent: NotRequired[float]
    """This and the next are as in `SuccessRate`, and absent if no outcome is known."""
    interval_95: NotRequired[list[float]]
    twins: NotRequired[int]
    """The number of paired rollouts. This and the next two are absent if there are none."""
    ndtw: NotRequired[float]
    """The mean normalised dynamic time warping score of the tool's paths, which is 1 for equal paths."""
    paired: NotRequired[dict[str, PairedMeasure]]
    """For "seconds_to_settle" and "path_length_m"."""
