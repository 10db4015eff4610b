"""What a visuomotor encoder takes and gives. Its checkpoints and its ONNX file store this."""

from dataclasses import dataclass
from typing import Literal, Self, TypedDict

from perception.formats.workcell_labels import StoredWorkcellInfo, WorkcellInfo

Inputs = Literal["rgb", "depth", "rgbd"]


class StoredVisuomotorSpec(TypedDict):
    """A `VisuomotorSpec` in plain values."""

    width: int
    height: int
    inputs: Inputs
    keypoint_names: list[str]
    label_names: list[str]
    workcell: StoredWorkcellInfo | None


@dataclass(frozen=True)
class VisuomotorSpec:
    width: int
    height: int
    """This and `width` are in pixels. Every image is resized to them."""
    inputs: Inputs
    keypoint_names: list[str]
    """The keypoints that have labels, each with a mask. They come first, before any that the encoder finds itself."""
    label_names: list[str]
    """The values that the network regresses: the columns of a labels.csv, or `regressed_labels` of a workcell."""
    workcell: WorkcellInfo | None = None

    @property
    def state_names(self) -> list[str]:
        """Names the encoder's `state` output."""
        if self.workcell is None:
            return list(self.label_names)
        if self.workcell.cameras[0].link is None:
            return list(self.workcell.state_names)
        # A camera on the arm cannot tell where the base is, so its positions are in the frame of its link.
        in_link_frame = {f"{name}_{axis}": f"{name}_link_{axis}" for name in self.keypoint_names for axis in "xyz"}
        return [in_link_frame.get(name, name) for name in self.workcell.state_names]

    @property
    def focal(self) -> float:
        """The focal length in pixels by which depth is normalized. Without a workcell, that of a 53 degree lens."""
        return float(self.width) if self.workcell is None else self.workcell.cameras[0].camera.fx

    @property
    def is_self_supervised(self) -> bool:
        return not self.keypoint_names and not self.label_names

    def to_stored(self) -> StoredVisuomotorSpec:
        return {
            "width": self.width,
            "height": self.height,
            "inputs": self.inputs,
            "keypoint_names": list(self.keypoint_names),
            "label_names": list(self.label_names),
            "workcell": None if self.workcell is None else self.workcell.to_stored(),
        }

    @classmethod
    def from_stored(cls, stored: StoredVisuomotorSpec) -> Self:
        return cls(
            width=stored["width"],
            height=stored["height"],
            inputs=stored["inputs"],
            keypoint_names=list(stored["keypoint_names"]),
            label_names=list(stored["label_names"]),
            workcell=None if stored["workcell"] is None else WorkcellInfo.from_stored(stored["workcell"]),
        )


def regressed_labels(workcell: WorkcellInfo) -> list[str]:
    """The state without the keypoints' x and y, which follow from the calibration, and then each keypoint's depth."""
    derived = {f"{name}_{axis}" for name in workcell.keypoint_names for axis in "xy"}
    depths = [f"{name}_depth" for name in workcell.keypoint_names]
    return [name for name in workcell.state_names if name not in derived] + depths
