import json
import pickle

import numpy as np
import pytest
from PIL import Image

from perception.errors import UserError
from perception.formats.bop import read_targets
from perception.formats.cameras import read_camera, write_camera
from perception.formats.checkpoints import read_checkpoint, write_checkpoint
from perception.formats.configs import build, load_config, to_stored
from perception.formats.files import atomic, locked
from perception.formats.images import list_images, read_image, read_images, write_image
from perception.formats.shards import decode_mask, encode_mask
from perception.geometry.camera import Camera
from perception.render.config import RenderConfig


def test_a_failed_write_leaves_the_old_file_and_no_litter(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(RuntimeError), atomic(tmp_path / "a") as partial:
        partial.write_text("half")
        raise RuntimeError
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_two_jobs_cannot_share_a_folder(tmp_path):
    with locked(tmp_path), pytest.raises(UserError, match="Another job"), locked(tmp_path):
        pass


def test_masks_are_cocos_column_runs(rng):
    assert encode_mask(np.array([[1, 0, 1], [1, 0, 0]], bool)) == {"counts": [0, 2, 2, 1, 1], "size": [2, 3]}
    for share in (0, 0.1, 0.5, 1):
        mask = rng.random((7, 5)) < share
        assert np.array_equal(decode_mask(encode_mask(mask)), mask)


def test_images_are_rgb_upright_and_eight_bit(tmp_path):
    red = np.full((2, 4, 3), (200, 10, 0), np.uint8)
    write_image(tmp_path / "red.png", red)
    assert Image.open(tmp_path / "red.png").getpixel((0, 0)) == (200, 10, 0)
    assert np.array_equal(read_image(tmp_path / "red.png"), red)
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.fromarray(red).save(tmp_path / "turned.jpg", exif=turned)
    assert read_image(tmp_path / "turned.jpg").shape == (4, 2, 3)
    Image.fromarray(np.full((2, 2), 0x8000, np.uint16)).save(tmp_path / "deep.png")
    assert read_image(tmp_path / "deep.png")[0, 0].tolist() == [128] * 3


def test_a_messy_folder_gives_its_good_images_and_counts_the_damaged(tmp_path, capsys):
    write_image(tmp_path / "é x" / "A.JPG", np.zeros((4, 4, 3), np.uint8))
    for name in (".DS_Store", "._A.jpg", "notes.txt", "cut.jpg"):
        (tmp_path / name).write_bytes(b"\xff\xd8")
    assert [path.name for path, _ in read_images(list_images(tmp_path))] == ["A.JPG"]
    assert "Skipped 1" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_camera_round_trips_however_it_is_saved(encoding, tmp_path):
    camera, path = Camera(640, 480, 500.0, 501.0, 320.5, 240.5, (0.1, 0.2, 0.0, 0.0, 0.3)), tmp_path / "camera.json"
    write_camera(path, camera)
    path.write_text(path.read_text(), encoding=encoding)
    assert read_camera(path) == camera


@pytest.mark.parametrize(
    ("change", "message"), [({"fx": None}, "wrong value"), ({"fx": -1}, "focal length"), ({"distortion": [1]}, "k1")]
)
def test_a_bad_camera_is_refused(change, message, tmp_path):
    (tmp_path / "c.json").write_text(json.dumps({"width": 8, "height": 8, "fx": 9, "fy": 9, "cx": 4, "cy": 4} | change))
    with pytest.raises(UserError, match=message):
        read_camera(tmp_path / "c.json")


def test_flags_beat_overrides_which_beat_the_file(tmp_path):
    (tmp_path / "c.yaml").write_text("seed: 1\nshard_size: 5\nscene: {view: {size: 64, crop_prob: 0.1}}")
    config = load_config(
        RenderConfig, tmp_path / "c.yaml", ["seed=2", "scene.view.size=32"], {"seed": 3, "units": None}
    )
    assert (config.seed, config.shard_size, config.scene.view.size, config.scene.view.crop_prob) == (3, 5, 32, 0.1)
    assert build(RenderConfig, to_stored(config), "") == config


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("scene: {lihgts: {}}", "Did you mean scene.lights"),
        ("scene: {view: {distance: [9, 2]}}", r"scene.view.distance is \[9.0, 2.0\]. Put the lower"),
        ("scene: {view: {size: big}}", "scene.view.size is 'big'"),
        ("scene: {part: {absent_prob: .nan}}", "between 0 and 1"),
        ("scene: 3", "scene must hold"),
        ("format_version: 99", "Upgrade"),
        ("format_version: '1'", "format_version is '1'. It must be a whole number"),
        ("seed: [", "not valid YAML"),
        ("seed: 1\nseed: 2", "seed.*twice"),
    ],
)
def test_config_mistakes_name_the_key(text, message, tmp_path):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_config(RenderConfig, tmp_path / "c.yaml")


def test_a_checkpoint_cannot_run_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    (tmp_path / "a.ckpt").write_bytes(pickle.dumps(Trap(), protocol=2))
    with pytest.raises(UserError, match="not a checkpoint"):
        read_checkpoint(tmp_path / "a.ckpt")
    assert not (tmp_path / "sprung").exists()


def test_a_checkpoint_from_a_later_release_asks_for_an_upgrade(tmp_path):
    write_checkpoint(tmp_path / "a.ckpt", {"kind": "encoder", "format_version": 99})
    with pytest.raises(UserError, match="Upgrade"):
        read_checkpoint(tmp_path / "a.ckpt")


@pytest.mark.parametrize("value", [None, float("nan"), float("inf")])
@pytest.mark.parametrize("key", ["cam_R_m2c", "cam_t_m2c"])
def test_a_label_that_is_not_finite_is_refused(key, value, tmp_path):
    record = {"obj_id": 1, "cam_R_m2c": np.eye(3).ravel().tolist(), "cam_t_m2c": [0, 0, 500]}
    record[key][0] = value
    (tmp_path / "scene_gt.json").write_text(json.dumps({"0": [record]}))
    with pytest.raises(UserError, match=r"scene_gt\.json has a wrong value.*not finite"):
        read_targets(tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("scene: " + "{a: " * 40 + "1" + "}" * 40, "over 32 levels"),
        ("scene: " + "[" * 5000 + "]" * 5000, "over 32 levels"),
        ("scene: &loop [*loop]", "over 32 levels"),
        (
            "a0: &a0 [1]\n" + "".join(f"a{it + 1}: &a{it + 1} [{f'*a{it}, ' * 9}]\n" for it in range(12)),
            "100,000 values",
        ),
        ("seed: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("Shard_Size: 5", "Did you mean shard_size"),
        ("SEED: 5", "Did you mean seed"),
    ],
    ids=["deep", "deeper", "loop", "aliases", "code", "case", "capitals"],
)
def test_a_config_that_would_hang_run_code_or_be_misread_is_refused(text, message, tmp_path):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_config(RenderConfig, tmp_path / "c.yaml")
