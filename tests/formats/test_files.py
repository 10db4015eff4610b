"""Atomic writes and locks."""

import pytest

from perception.errors import UserError
from perception.formats.files import atomic, locked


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
