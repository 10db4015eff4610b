import pickle

import pytest
import torch

from perception.errors import UserError
from perception.formats.checkpoints import checkpoint_header, read_checkpoint, write_checkpoint


class CreatesFileWhenUnpickled:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def save_as_bare_pickle(content, path):
    path.write_bytes(pickle.dumps(content, protocol=2))


# A bare pickle already fails the check of the zip archive. What torch saves gets as far as the unpickler.
@pytest.mark.parametrize("save", [save_as_bare_pickle, torch.save])
def test_a_checkpoint_cannot_run_code(save, tmp_path):
    evidence = tmp_path / "evidence"
    save(checkpoint_header("encoder") | {"weights": CreatesFileWhenUnpickled(evidence)}, tmp_path / "a.ckpt")

    with pytest.raises(UserError, match="not a checkpoint"):
        read_checkpoint(tmp_path / "a.ckpt")
    assert not evidence.exists()


def test_a_checkpoint_from_a_later_release_asks_for_an_upgrade(tmp_path):
    write_checkpoint(tmp_path / "a.ckpt", {"kind": "encoder", "format_version": 99})
    with pytest.raises(UserError, match="Upgrade"):
        read_checkpoint(tmp_path / "a.ckpt")
