"""`perception.load_encoder`, and the files of `export --features`."""

import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import perception
from perception.encoder.pose import NetworkConfig
from perception.encoder.pose_features import _letterbox
from perception.encoder.visuomotor import VisuomotorEncoder
from perception.errors import UserError
from perception.export.image_batches import example_batches
from perception.export.torchscript import write_torchscript
from perception.formats.checkpoints import checkpoint_header, write_checkpoint
from perception.formats.visuomotor_spec import VisuomotorSpec

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.load` is deprecated")

WITHOUT_THE_PACKAGE = """
import sys
sys.modules.update(perception=None, timm=None)  # Importing either now fails.
import torch
encoder = torch.jit.load("features.pt")
torch.save(encoder(torch.load("images.pt")), "result.pt")
"""


def write_visuomotor(path, inputs):
    torch.manual_seed(0)
    spec = VisuomotorSpec(64, 48, inputs, ["object"], ["x", "y"])
    encoder = VisuomotorEncoder(NetworkConfig("test_resnet", pretrained=False, width=16), spec)
    weights = {f"encoder.{name}": tensor for name, tensor in encoder.state_dict().items()}
    write_checkpoint(path, checkpoint_header("encoder") | {"encoder": encoder.blueprint(), "state_dict": weights})
    return path


@pytest.fixture(params=["pose", "visuomotor"])
def checkpoint(request, released, tmp_path):
    if request.param == "pose":
        return released / "run/encoder/best.ckpt"
    return write_visuomotor(tmp_path / "best.ckpt", "rgb")


@pytest.fixture
def images(rng):
    return torch.from_numpy(rng.integers(256, size=(5, 70, 90, 3), dtype=np.uint8))


def test_importing_the_package_does_not_import_torch():
    subprocess.run([sys.executable, "-c", "import sys, perception; assert 'torch' not in sys.modules"], check=True)


def test_it_stays_frozen_inside_a_network_that_trains(checkpoint, images):
    random_state = torch.get_rng_state()
    encoder = perception.load_encoder(str(checkpoint.parent))
    assert torch.equal(random_state, torch.get_rng_state())
    before = encoder(images)
    assert before.shape == (5, encoder.feature_dim)
    assert before.dtype == torch.float32
    assert not any(parameter.requires_grad for parameter in encoder.parameters())

    network = nn.Sequential(encoder, nn.Linear(encoder.feature_dim, 1)).train().requires_grad_()
    network.apply(lambda layer: nn.init.orthogonal_(layer.weight) if isinstance(layer, nn.Linear) else None)
    network(images).sum().backward()
    torch.optim.AdamW(network.parameters(), 0.1).step()

    assert network[1].weight.grad.abs().sum() > 0
    assert torch.equal(encoder(images), before)
    torch.testing.assert_close(encoder(images[2:3]), before[2:3], atol=1e-4, rtol=1e-4)


def test_alpha_is_dropped_and_other_layouts_are_refused(checkpoint, images):
    encoder = perception.load_encoder(checkpoint)
    rgba = torch.cat([images, images[..., :1]], dim=3).numpy()
    torch.testing.assert_close(encoder(rgba), encoder(images))
    for wrong, hint in ((images / 255, "uint8"), (images.permute(0, 3, 1, 2), "channels-first"), (images[0], "batch")):
        with pytest.raises(UserError, match=hint):
            encoder(wrong)


def test_other_files_are_refused(released, tmp_path):
    run = released / "run"
    for path, hint in ((run / "encoder.onnx", "ONNX"), (run / "policy/policy.ckpt", "policy"), (tmp_path, "no best")):
        with pytest.raises(UserError, match=hint):
            perception.load_encoder(path)


def test_a_pose_encoders_images_keep_their_aspect_ratio():
    square = _letterbox(torch.ones(1, 1, 30, 60), 16)[0, 0]
    assert square.sum(dim=1).tolist() == pytest.approx([0] * 4 + [16] * 8 + [0] * 4)


@pytest.mark.parametrize("inputs", ["depth", "rgbd"])
def test_depth_is_taken_as_simulators_give_it(inputs, images, tmp_path):
    encoder = perception.load_encoder(write_visuomotor(tmp_path / "best.ckpt", inputs))
    with pytest.raises(UserError, match="depth="):
        encoder(images)
    depth = 1 + images[..., 0] / 1000
    depth[:, :10] = 0
    expected = encoder(images, depth)
    simulated = depth.where(depth > 0, torch.inf)[..., None]
    given = images if inputs == "rgbd" else None
    torch.testing.assert_close(encoder(given, simulated), expected)

    write_torchscript(tmp_path / "features.pt", encoder, example_batches(inputs, encoder.image_size))
    torch.testing.assert_close(torch.jit.load(tmp_path / "features.pt")(given, simulated), expected)


def test_the_torch_file_checks_its_input_and_follows_it_to_another_device(checkpoint, images, tmp_path):
    encoder = perception.load_encoder(checkpoint)
    write_torchscript(tmp_path / "features.pt", encoder, example_batches("rgb", encoder.image_size))
    assert perception.__path__[0].encode() not in (tmp_path / "features.pt").read_bytes()
    scripted = torch.jit.load(tmp_path / "features.pt")
    for wrong, hint in ((images / 255, "uint8"), (images.permute(0, 3, 1, 2), "channels last")):
        with pytest.raises(torch.jit.Error, match=hint):
            scripted(wrong)

    # The meta device stands in for a GPU: it too refuses to mix with tensors that were made on the CPU.
    for module in scripted.modules():
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            setattr(module, name, tensor.to("meta"))
    assert scripted(images.to("meta")).is_meta


@pytest.mark.e2e
def test_both_exported_files_give_the_modules_features_without_the_package(sim2real, checkpoint, images, tmp_path):
    expected = perception.load_encoder(checkpoint)(images)
    sim2real("export", checkpoint, "--features", "--out", tmp_path)

    (from_onnx,) = onnxruntime.InferenceSession(tmp_path / "features.onnx").run(None, {"images": images.numpy()})
    np.testing.assert_allclose(from_onnx, expected, atol=1e-3)
    torch.save(images, tmp_path / "images.pt")
    subprocess.run([sys.executable, "-c", WITHOUT_THE_PACKAGE], cwd=tmp_path, check=True)
    torch.testing.assert_close(torch.load(tmp_path / "result.pt"), expected, atol=1e-4, rtol=1e-4)
