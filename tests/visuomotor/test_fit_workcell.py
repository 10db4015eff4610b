import numpy as np
import pytest
import torch

from perception.data.frames import open_frames
from perception.encoder.lifting import lift_keypoints
from perception.encoder.loading import rebuild_encoder
from perception.formats.checkpoints import read_checkpoint
from perception.formats.configs import load_config
from perception.formats.dataset import Dataset
from perception.formats.images import write_image
from perception.render.config import RenderConfig
from perception.robot.config import WorkcellConfig
from perception.robot.envs.pixel_dataset import render_workcell_dataset
from perception.robot.tasks.reach import Reach


@pytest.fixture(scope="module")
def two_cameras(workcell, tmp_path_factory):
    """A dataset of a fixed camera and a wrist camera, both exactly as calibrated."""
    folder = tmp_path_factory.mktemp("workcell")
    pixels = {"width": 64, "camera_shift": 0, "camera_turn_deg": 0, "focal_error": 0}
    scene = {"pixels": pixels, "materials": {"texture_count": 4}}
    link = workcell.arm.model.body(workcell.arm.model.nbody - 1).name
    wrist = {"link": link, "position": [0, 0.08, 0], "looks_at": [0.2, 0, 0]}
    config = load_config(RenderConfig, None, flags={"scene": scene, "appearances": 2})
    cell = load_config(WorkcellConfig, None, flags={"more_mounts": [wrist]})
    render_workcell_dataset(config, 40, folder, cell, Reach(), workers=1)
    return folder


def test_the_labels_that_are_trained_on_lift_to_the_true_state(two_cameras):
    dataset = Dataset(two_cameras)
    source = open_frames(two_cameras, "rgb", 128)
    checked_cameras = []
    for index in range(len(source)):
        truth = dataset[index].workcell
        frame = source[index]
        labels = dict(zip(source.spec.label_names, frame.labels, strict=True))
        if truth.camera_index == 1:
            assert np.isnan(labels["part_z"])
        elif not np.isnan(frame.keypoints[0]).any():
            arrays = (frame.keypoints[None, :1], [[labels["part_z"]]], [[labels["part_depth"]]])
            point = lift_keypoints(*(torch.tensor(array) for array in arrays), source.spec.workcell, 0)
            np.testing.assert_allclose(point[0, 0], truth.state[:3], atol=1e-3)
        checked_cameras.append(truth.camera_index)
    assert set(checked_cameras) == {0, 1}


@pytest.mark.parametrize("inputs", ["rgb", "rgbd"])
def test_every_method_trains_on_two_cameras(inputs, two_cameras, tmp_path, sim2real):
    dataset = Dataset(two_cameras)
    for index in range(8):
        frame = dataset[index]
        write_image(tmp_path / f"photos/{index}.png", frame.rgb)
        write_image(tmp_path / f"photos/depth/{index}.png", (1000 * frame.depth).astype(np.uint16))
    methods = [f"--config=configs/{name}.yaml" for name in ("dann", "mmd", "coral", "contrastive")]
    if inputs == "rgb":
        methods.append("--model.methods+={class_path: perception.adapt.CycleGAN, init_args: {steps: 2}}")
    sim2real(
        "fit",
        *methods,
        "--model.network={backbone: test_resnet, pretrained: false, width: 16}",
        f"--data={{synthetic: {two_cameras}, real: {tmp_path / 'photos'}, inputs: {inputs}, batch_size: 8}}",
        "--data.photos={pseudo_label_rounds: [0.3], trusted_confidence: 0}",
        f"--trainer={{max_steps: 3, default_root_dir: {tmp_path / 'run'}}}",
    )
    encoder = rebuild_encoder(read_checkpoint(tmp_path / "run/best.ckpt", "encoder"))
    assert encoder.state_names[:6] == ["part_x", "part_y", "part_z", "tool_x", "tool_y", "tool_z"]
    for camera_index in (0, 1):
        encoding = encoder.encode(torch.from_numpy(frame.rgb[None]), torch.from_numpy(frame.depth[None]), camera_index)
        assert encoding.features.shape == (1, encoder.feature_dim)
        assert encoding.state.isfinite().all()
