"""The adaptation method that trains on an episode's frames with labels from its joint readings."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_only

from perception.adapt.context import FramePhaseContext, LabellingRound
from perception.adapt.frame_pseudo_labelling import LabelledFrames
from perception.adapt.frame_pseudo_labels import FramePseudoLabel, label_frames
from perception.adapt.method import Method
from perception.calibrate.kinematics.arm_shape import ArmShape
from perception.calibrate.kinematics.camera_fit import CameraFit, ToolKeypoints, fit_to_edges, fit_to_keypoints
from perception.calibrate.kinematics.clips import CLIP_LENGTH, Clip, read_clips
from perception.calibrate.kinematics.labels import label_clip, still_part
from perception.calibrate.kinematics.summary import camera_error, reason_to_distrust, write_results
from perception.console import say
from perception.data.config import DataConfig
from perception.data.frame_photos import FramePhoto, with_static_scenes
from perception.data.hooks import FrameHook
from perception.errors import UserError, require
from perception.formats.configs import build
from perception.formats.dataset import Dataset
from perception.formats.lerobot.dataset import LeRobotDataset, is_lerobot_dataset
from perception.formats.lerobot.joints import ArmChoice
from perception.formats.visuomotor_spec import VisuomotorSpec
from perception.geometry.poses import invert
from perception.robot.envs.pixel_dataset import read_dataset_workcell
from perception.scene.config import SceneConfig

_TOOL = 1  # Among the keypoints.
_MIN_PRESENCE = 0.3
_MESH_TOLERANCE = 0.5  # Pixels of a key frame.


class _Episodes:
    """The workcell of the renders, and clips of the real episodes."""

    def __init__(self, data: DataConfig, spec: VisuomotorSpec, arm: ArmChoice, max_clips: int) -> None:
        renders = Dataset(data.synthetic)
        self.workcell, _ = read_dataset_workcell(renders)
        self.ranges = build(SceneConfig, renders.manifest.config["scene"], str(data.synthetic)).pixels
        assert data.real is not None
        self.dataset = LeRobotDataset(data.real)
        camera = self.workcell.camera
        size = (spec.width, spec.height)
        self.clips: list[Clip] = read_clips(self.dataset, self.workcell.arm.joint_names, arm, camera, size, max_clips)
        self.photos = with_static_scenes([FramePhoto(rgb) for clip in self.clips for rgb in clip.frames])
        self.key_frame_camera = camera.resized(*self.clips[0].key_frame.shape[1::-1])
        distance = float(np.linalg.norm(self.workcell.mount_from_camera[:3, 3]))
        self.shape = ArmShape(self.workcell.arm, _MESH_TOLERANCE * distance / self.key_frame_camera.fx)


class Kinematics(Method):
    """Teaches a visuomotor encoder where the arm is in real frames, by forward kinematics of `data.real`'s episodes.

    At each pseudo-labelling round it first fits the pose of the workcell's first camera, which must be fixed.

    Args:
        prob: Probability that an image in a batch is such a frame.
        clips: How many clips of a second are taken from the episodes, at most.
        arm: With two arms, the one that the workcell has, such as `left`.
        units: Of the joint readings, where they are ambiguous.
        calibration: LeRobot's calibration file of that arm, for readings from -100 to 100.
    """

    aligns = False

    def __init__(
        self,
        prob: float = 0.3,
        clips: int = 80,
        arm: str | None = None,
        units: Literal["degrees", "radians", "normalized"] | None = None,
        calibration: Path | None = None,
    ) -> None:
        super().__init__(weight=1.0, warm_up=0.0)
        require(0 <= prob <= 1, f"Kinematics's prob is {prob}. It must lie between 0 and 1.")
        require(clips >= 1, f"Kinematics's clips is {clips}. It must be at least 1.")
        self._prob = prob
        self._max_clips = clips
        self._arm = ArmChoice(arm, units, calibration)
        self._episodes: _Episodes | None = None
        self._round_step = -1
        self._fit: CameraFit | None = None
        self._teacher_labels: list[FramePseudoLabel] = []

    def check_data(self, data: DataConfig, spec: VisuomotorSpec | None) -> None:
        if spec is None or spec.workcell is None or "tool" not in spec.keypoint_names:
            raise UserError("Kinematics needs renders of the arm. Make them with `render --observation pixels --task`.")
        require(not spec.workcell.cameras[0].link, "Kinematics needs a fixed camera as the workcell's mount.")
        require(spec.inputs == "rgb", "Episodes hold no depth. Leave Kinematics out, or set data.inputs to rgb.")
        require(
            data.real and is_lerobot_dataset(data.real),
            f"Kinematics needs joint readings, and {data.real} is no LeRobot dataset. Give one as data.real.",
        )
        require(data.photos.pseudo_label_rounds, "Kinematics acts at data.photos.pseudo_label_rounds. Give one.")
        self._episodes = _Episodes(data, spec, self._arm, self._max_clips)

    def frame_hook(self, phase: FramePhaseContext) -> FrameHook | None:
        episodes = self._episodes
        if phase.round is None or episodes is None:
            return None
        if phase.round.step != self._round_step or len(self._teacher_labels) != len(episodes.photos):
            self._label_round(phase.round, episodes)
        if self._fit is None:
            return None
        frames = []
        for index, clip in enumerate(episodes.clips):
            labels = self._teacher_labels[index * CLIP_LENGTH : (index + 1) * CLIP_LENGTH]
            part = still_part(labels, phase.round.data.photos.trusted_confidence, clip.frames[0].shape)
            frames += label_clip(clip, part, episodes.shape, self._fit, phase.spec)
        return LabelledFrames(frames, self._prob)

    def _label_round(self, latest: LabellingRound, episodes: _Episodes) -> None:
        """A round whose fit cannot be trusted leaves the last one in place."""
        self._round_step = latest.step
        self._teacher_labels = label_frames(latest.teacher, episodes.photos)
        assert latest.teacher.spec.workcell is not None
        keypoints = ToolKeypoints(
            pixels=np.array([label.keypoints[_TOOL] for label in self._teacher_labels]),
            is_present=np.array([label.presence[_TOOL] >= _MIN_PRESENCE for label in self._teacher_labels]),
            camera=latest.teacher.spec.workcell.cameras[0].camera,
        )
        workcell = episodes.workcell
        fit = fit_to_keypoints(workcell.arm, episodes.clips, keypoints, workcell.mount_from_camera)
        reason = reason_to_distrust(fit.tool_points(workcell.arm, episodes.clips), keypoints)
        if not reason:
            fit = fit_to_edges(episodes.shape, episodes.clips, episodes.key_frame_camera, fit)
            reason = reason_to_distrust(fit.tool_points(workcell.arm, episodes.clips), keypoints)
        if reason:
            say(f"Step {latest.step}: the camera's pose was not fitted, since {reason}.")
            return
        self._fit = fit
        metres, degrees = camera_error(fit, workcell)
        say(
            f"Step {latest.step}: the camera is {100 * metres:.1f} cm and {degrees:.1f} degrees from workcell.mount, "
            f"and its frames are {1000 * fit.delay:.0f} ms late."
        )
        rank_zero_only(write_results)(latest.folder, fit, episodes.dataset, workcell, episodes.shape, episodes.clips)

    def calibrated_spec(self, spec: VisuomotorSpec) -> VisuomotorSpec:
        """A pose within the renders' own camera errors is not taken over, so that a policy can still use them."""
        if self._fit is None or self._episodes is None or spec.workcell is None:
            return spec
        metres, degrees = camera_error(self._fit, self._episodes.workcell)
        if metres <= self._episodes.ranges.camera_shift and degrees <= self._episodes.ranges.camera_turn_deg:
            return spec
        first, *others = spec.workcell.cameras
        cameras = [replace(first, mount_from_camera=invert(self._fit.camera_from_base)), *others]
        return replace(spec, workcell=replace(spec.workcell, cameras=cameras))

    def get_extra_state(self) -> dict[str, Any]:
        fit = None if self._fit is None else [torch.tensor(value) for value in vars(self._fit).values()]
        return {"step": self._round_step, "fit": fit, "labels": [label.to_stored() for label in self._teacher_labels]}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._round_step = state["step"]
        self._teacher_labels = [FramePseudoLabel.from_stored(*fields) for fields in state["labels"]]
        if state["fit"] is not None:
            camera_from_base, delay, joint_offsets = (tensor.cpu().numpy() for tensor in state["fit"])
            self._fit = CameraFit(camera_from_base, float(delay), joint_offsets)
