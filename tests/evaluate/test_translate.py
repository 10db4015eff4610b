import numpy as np
import pytest
import torch

from perception.adapt.translator import Translator
from perception.formats.checkpoints import checkpoint_header, write_checkpoint
from perception.formats.image_folders import read_image_folder
from perception.formats.images import read_image, write_image

NAMES = ["a.png", "day/a.png", "day/b.png"]


def write_translator(path, **stored):
    """Its generator into the real domain halves the brightness, give or take its noise. The other does nothing."""
    torch.manual_seed(0)
    translator = Translator()
    last_layer = translator.generators["to_real"].out
    with torch.no_grad():
        last_layer.weight.normal_(0, 1e-3)
        last_layer.bias[:3] = np.arctanh(-0.5)
    write_checkpoint(path, checkpoint_header("translator") | {"states": [translator.state_dict()], **stored})
    return path


@pytest.fixture
def translator(tmp_path):
    return write_translator(tmp_path / "training/translator.ckpt", size=[32, 32])


@pytest.fixture
def source(rng, tmp_path):
    folder = tmp_path / "source"
    for name, shape in zip(NAMES, [(150, 201), (9, 7), (32, 32)], strict=True):
        image = rng.integers(256, size=(*shape, 3), dtype=np.uint8)
        write_image(folder / name, image)
        write_image(folder / "masks" / name, image[..., 0])
    (folder / "labels.csv").write_text("file,x\na.png,1\nday/a.png,2\nday/b.png,3\n")
    return folder


def test_images_keep_their_names_sizes_detail_and_labels(sim2real, translator, source, tmp_path):
    out = tmp_path / "out"
    assert "Translated 3" in sim2real("translate", translator, source, out)
    for name in NAMES:
        assert np.abs(read_image(out / name) - read_image(source / name) / 2).mean() < 5
        assert (out / "masks" / name).read_bytes() == (source / "masks" / name).read_bytes()
    assert read_image_folder(out).labels.tolist() == [[1], [2], [3]]


def test_a_resumed_job_writes_the_same_images(sim2real, mistake, translator, source, tmp_path):
    out = tmp_path / "out"
    sim2real("translate", translator, source, out)
    first = (out / "day/b.png").read_bytes()
    (out / "day/b.png").unlink()
    assert "2 were done already" in sim2real("translate", translator.parent, source, out)
    assert (out / "day/b.png").read_bytes() == first

    assert "another translator, source or seed" in mistake("translate", translator, source, out, "--seed", 1)
    sim2real("translate", translator, source, tmp_path / "other", "--seed", 1)
    assert (tmp_path / "other/day/b.png").read_bytes() != first


def test_an_encoders_checkpoint_leads_to_the_translator_beside_it(sim2real, mistake, released, source, tmp_path):
    encoder = tmp_path / "best.ckpt"
    encoder.write_bytes((released / "run/encoder/best.ckpt").read_bytes())
    assert "configs/cyclegan.yaml" in mistake("translate", encoder, source, tmp_path / "out")
    write_translator(tmp_path / "translator.ckpt")  # The first release stored no size.
    printed = sim2real("translate", encoder, source, tmp_path / "out")
    assert "Translated 3" in printed
    assert "full size" not in printed


def test_no_file_of_the_user_is_replaced(mistake, translator, source, tmp_path):
    (tmp_path / "link").symlink_to(source)
    for out in (source, source / "out", tmp_path, tmp_path / "link"):
        assert "overlaps" in mistake("translate", translator, source, out)
    assert "other files" in mistake("translate", translator, source, translator.parent)
