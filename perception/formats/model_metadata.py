"""The schema of the metadata in the exported ONNX files. Each value is stored as JSON, under its key here."""

from typing import Any, Literal, NotRequired, TypedDict

from perception.formats.visuomotor_spec import StoredVisuomotorSpec

StoredConfig = dict[str, Any]
"""A config dataclass, as `configs.to_stored` writes it and `configs.build` reads it."""


class StoredInputSpec(TypedDict):
    """The fields of `runtime.pose.maps.InputSpec`."""

    size: int
    span: float
    smallest: float
    inputs: NotRequired[str]
    crowded: NotRequired[bool]


class StoredEstimatorSettings(TypedDict):
    """The fields of `runtime.pose.settings.EstimatorSettings`."""

    version: int
    distance_scales: list[float]
    confidence_weights: NotRequired[list[list[float]]]


class StoredJaws(TypedDict):
    positions: list[float]
    gaps: list[float]
    qpos: list[list[float]]
    length: float


class StoredArm(TypedDict):
    xml: str
    """MJCF."""
    links: dict[str, str]
    """Each body's visual mesh, by the body's index, as `models.encode_mesh` writes it."""
    jaws: StoredJaws | None


class StoredObject(TypedDict):
    """The fields of `robot.model.objects.WorkcellObject`."""

    name: str
    mesh: str
    pieces: list[list[list[float]]]
    base_from_object: list[list[float]]
    mass: float | None
    position_error: float


class StoredWorkcell(TypedDict):
    """The fields of `robot.model.workcell.Workcell`, but for the part's mesh."""

    config: StoredConfig
    arm: StoredArm
    camera: StoredConfig
    mount_from_camera: list[list[float]]
    region: list[list[float]]
    home: list[float]
    pieces: list[list[list[float]]]
    goal: NotRequired[list[float]]
    objects: NotRequired[list[StoredObject]]


class StoredPerceptionNoise(TypedDict, total=False):
    """The arrays of `robot.envs.perception_noise.PerceptionNoiseModel`. With none, perception is perfect."""

    errors: list[list[float]]
    confidences: list[float]
    turns: list[list[float]]
    situations: list[int]


class EncoderMetadata(TypedDict):
    kind: Literal["encoder"]
    format_version: int
    inputs: dict[str, str]
    """The shape and meaning of each of the graph's inputs."""
    outputs: dict[str, str]
    stride: int
    """Image pixels along the side of one output pixel."""
    optics: StoredInputSpec
    object_id: int
    diameter_m: float
    mesh: str
    """The first part, as `models.encode_mesh` writes it."""
    object_ids: list[int]
    more_meshes: list[str]
    estimator: StoredEstimatorSettings
    quantized_from_sha256: NotRequired[str]
    """In an 8-bit encoder: the checksum of the float one."""


class VisuomotorMetadata(TypedDict):
    kind: Literal["visuomotor_encoder"]
    format_version: int
    inputs: dict[str, str]
    outputs: dict[str, str]
    state_names: list[str]
    """Of the columns of the `state` output."""
    feature_dim: int
    keypoint_names: list[str]
    """Of the keypoints that had labels."""
    num_keypoints: int
    """Those, and then any that were learned. The features begin with x, y (-1 to 1) and the presence of each."""
    camera_index: int
    """The workcell's camera, by whose calibration `state` is computed."""
    spec: StoredVisuomotorSpec
    quantized_from_sha256: NotRequired[str]
    """In an 8-bit encoder: the checksum of the float one."""


class FeaturesMetadata(TypedDict):
    kind: Literal["features"]
    format_version: int
    inputs: dict[str, str]
    outputs: dict[str, str]
    feature_dim: int
    image_size: list[int]
    """The width and height to which the graph reduces images."""


class PolicyMetadata(TypedDict):
    kind: Literal["policy"]
    format_version: int
    inputs: dict[str, str]
    outputs: dict[str, str]
    joint_names: list[str]
    joint_units: str
    sliding_joints: list[str]
    joint_limits: list[list[float]]
    """(J, 2) radians, or metres for a slide."""
    home: list[float]
    control_hz: float
    camera_hz: float
    table_height: float | None
    """Metres along the base's z axis, if poses near the table are projected onto it."""
    camera_link: dict[str, Any] | None
    """For a wrist camera: the kinematic chain to its link, as `Chain.to_stored` writes it."""
    task: str
    task_config: StoredConfig
    encoder: str
    """The path of the encoder that the policy was trained with."""
    encoder_sha256: str
    cell: StoredWorkcell | None
    """None stands for the built-in arm's workcell."""
    ranges: StoredConfig | None
    """Of dynamics randomization. None stands for nominal dynamics."""
    sight: StoredPerceptionNoise
    usual_features: list[float]
    """The encoder's mean feature vector, for a policy that reads features."""
    camera: StoredConfig
    mesh: str
    link_hulls: NotRequired[dict[str, Any]]
    """The links' shapes, as `LinkHulls.to_stored` writes them, with which `deploy` keeps them above the table."""
    last_targets_column: NotRequired[int]
    """With integrated actions: the column of `state` from which it holds the last targets (J), and then a 1."""


ModelMetadata = EncoderMetadata | VisuomotorMetadata | FeaturesMetadata | PolicyMetadata
