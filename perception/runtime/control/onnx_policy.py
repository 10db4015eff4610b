"""Opens policy.onnx."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from perception.formats.model_metadata import PolicyMetadata
from perception.formats.models import open_model

if TYPE_CHECKING:
    from onnxruntime import InferenceSession


@dataclass(frozen=True, eq=False)
class OpenPolicy:
    """A policy's ONNX file that is ready to run. It holds no recurrent state, so controllers can share one."""

    path: Path
    session: "InferenceSession"
    metadata: PolicyMetadata


def open_policy(policy: str | Path | OpenPolicy) -> OpenPolicy:
    """Opens a policy's ONNX file. A policy that is open already is returned as it is."""
    if isinstance(policy, OpenPolicy):
        return policy
    path = Path(policy)
    session, metadata = open_model(path, "policy")
    return OpenPolicy(path, session, metadata)
