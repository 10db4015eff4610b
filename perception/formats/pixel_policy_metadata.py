"""The schema of the metadata in a policy.onnx that reads camera frames."""

from typing import Literal, TypedDict

from perception.formats.model_metadata import PolicyMetadata, StoredConfig


class PolicyCamera(TypedDict):
    image_input: str
    """The name of the graph's input for this camera's frames."""
    depth_input: str | None
    """The same for its depth, if the encoder reads depth."""
    link: str | None
    """The link that carries the camera, or None for a fixed camera."""
    mount_from_camera: list[list[float]]
    """(4, 4) the nominal mount, which the graph relies on."""
    camera: StoredConfig
    """The intrinsics, at the image size that the encoder resizes frames to."""


class PixelPolicyMetadata(PolicyMetadata):
    """The encoder is inside the file, so `encoder` and `encoder_sha256` only say where it came from."""

    observation: Literal["pixels"]
    cameras: list[PolicyCamera]
    appearance: StoredConfig
    """The render config of the encoder's dataset."""
