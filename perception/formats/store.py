"""Where a dataset is written: a folder on this machine, or any URL that fsspec knows."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Protocol

from perception.errors import UserError
from perception.formats.files import locked, visible_entries, write_bytes


class Store(Protocol):
    """Names are relative, with forward slashes. `str` gives the place, for messages."""

    def read(self, name: str) -> bytes | None: ...

    def write(self, name: str, content: bytes) -> None:
        """Whole, or not at all."""

    def is_empty(self) -> bool: ...

    def lock(self) -> AbstractContextManager[None]: ...


class _Folder:
    def __init__(self, path: Path) -> None:
        self._path = path

    def __str__(self) -> str:
        return str(self._path)

    def read(self, name: str) -> bytes | None:
        return (self._path / name).read_bytes() if (self._path / name).is_file() else None

    def write(self, name: str, content: bytes) -> None:
        write_bytes(self._path / name, content)

    def is_empty(self) -> bool:
        return not visible_entries(self._path)

    def lock(self) -> AbstractContextManager[None]:
        return locked(self._path)


class _Remote:
    def __init__(self, url: str) -> None:
        import fsspec

        self._url = url.rstrip("/")
        with self._reaching():
            self._system, self._root = fsspec.core.url_to_fs(self._url)

    def __str__(self) -> str:
        return self._url

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each file system has its own errors.
            raise UserError(
                f"{self._url} cannot be used ({error or type(error).__name__}). Check the URL and its credentials, "
                "and that fsspec's package for it is installed, such as s3fs or gcsfs. Finished shards are kept."
            ) from error

    def read(self, name: str) -> bytes | None:
        with self._reaching():
            path = f"{self._root}/{name}"
            return self._system.cat_file(path) if self._system.exists(path) else None

    def write(self, name: str, content: bytes) -> None:
        folder, _, file = f"{self._root}/{name}".rpartition("/")
        with self._reaching():
            self._system.makedirs(folder, exist_ok=True)
            self._system.pipe_file(f"{folder}/.{file}.partial", content)
            self._system.mv(f"{folder}/.{file}.partial", f"{folder}/{file}")

    def is_empty(self) -> bool:
        with self._reaching():
            paths = self._system.find(self._root, maxdepth=1, withdirs=True) if self._system.exists(self._root) else []
        return all(path.rstrip("/") == self._root or path.rpartition("/")[2].startswith(".") for path in paths)

    def lock(self) -> AbstractContextManager[None]:
        """Object stores have none that a killed job would free."""
        return nullcontext()


def open_store(place: Path | str) -> Store:
    name = str(place).removeprefix("file://")
    return _Remote(name) if isinstance(place, str) and "://" in name else _Folder(Path(name))
