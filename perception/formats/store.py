"""The place where a dataset is written: a folder on this machine, or any URL that fsspec knows."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Protocol

from perception.errors import UserError
from perception.formats.files import locked, visible_entries, write_bytes


class Store(Protocol):
    """Holds files under relative names with forward slashes. `str(store)` gives its path or URL, for messages."""

    def read(self, name: str) -> bytes | None:
        """Returns None if there is no such file."""

    def write(self, name: str, content: bytes) -> None:
        """Writes a file whole, or not at all."""

    def is_empty(self) -> bool:
        """Hidden files do not count."""

    def lock(self) -> AbstractContextManager[None]:
        """Keeps other jobs out during a `with` block, if the store can."""


def open_store(place: Path | str) -> Store:
    """A string with a scheme other than `file://` is a URL. Anything else is a folder."""
    name = str(place).removeprefix("file://")
    if isinstance(place, str) and "://" in name:
        return _RemoteStore(name)
    return _FolderStore(Path(name))


class _FolderStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def __str__(self) -> str:
        return str(self._folder)

    def read(self, name: str) -> bytes | None:
        path = self._folder / name
        return path.read_bytes() if path.is_file() else None

    def write(self, name: str, content: bytes) -> None:
        write_bytes(self._folder / name, content)

    def is_empty(self) -> bool:
        return not visible_entries(self._folder)

    def lock(self) -> AbstractContextManager[None]:
        return locked(self._folder)


class _RemoteStore:
    def __init__(self, url: str) -> None:
        import fsspec

        self._url = url.rstrip("/")
        with self._reporting_errors():
            self._file_system, self._root = fsspec.core.url_to_fs(self._url)

    def __str__(self) -> str:
        return self._url

    def read(self, name: str) -> bytes | None:
        path = f"{self._root}/{name}"
        with self._reporting_errors():
            return self._file_system.cat_file(path) if self._file_system.exists(path) else None

    def write(self, name: str, content: bytes) -> None:
        path = f"{self._root}/{name}"
        folder, _, file_name = path.rpartition("/")
        partial = f"{folder}/.{file_name}.partial"
        with self._reporting_errors():
            self._file_system.makedirs(folder, exist_ok=True)
            self._file_system.pipe_file(partial, content)
            self._file_system.mv(partial, path)

    def is_empty(self) -> bool:
        with self._reporting_errors():
            if not self._file_system.exists(self._root):
                return True
            paths = self._file_system.find(self._root, maxdepth=1, withdirs=True)
        names = [path.rpartition("/")[2] for path in paths if path.rstrip("/") != self._root]
        return all(name.startswith(".") for name in names)

    def lock(self) -> AbstractContextManager[None]:
        """Does nothing, because object stores have no lock that a killed job would free."""
        return nullcontext()

    @contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each file system has its own errors.
            raise UserError(
                f"{self._url} cannot be used ({error or type(error).__name__}). Check the URL and its credentials, "
                "and that fsspec's package for it is installed, such as s3fs or gcsfs. Finished shards are kept."
            ) from error
