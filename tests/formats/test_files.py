"""Atomic writes and locks."""

import stat

import pytest

from perception.errors import UserError
from perception.formats.files import atomic, copy_folder, locked


def test_the_copy_of_a_read_only_folder_is_writable(tmp_path):
    inner = tmp_path / "source/inner"
    inner.mkdir(parents=True)
    (inner / "mesh.ply").write_text("ply")
    (inner / "mesh.ply").chmod(0o444)
    inner.chmod(0o555)

    copy_folder(tmp_path / "source", tmp_path / "copy")

    copy = tmp_path / "copy/inner/mesh.ply"
    assert copy.read_text() == "ply"
    assert copy.stat().st_mode & copy.parent.stat().st_mode & stat.S_IWUSR


def test_a_failed_write_leaves_the_old_file_and_no_temporary_one(tmp_path):
    path = tmp_path / "result.txt"
    path.write_text("old")

    with pytest.raises(RuntimeError), atomic(path) as partial:
        partial.write_text("half")
        raise RuntimeError

    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "old"


def test_two_jobs_cannot_lock_the_same_folder(tmp_path):
    with locked(tmp_path), pytest.raises(UserError, match="Another job"), locked(tmp_path):
        pass
