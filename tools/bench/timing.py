"""Times the calls of another library's function, from inside the code that makes them."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple


class Call(NamedTuple):
    started: float
    """By `time.perf_counter`."""
    seconds: float


@contextmanager
def timed_calls(owner: object, name: str) -> Iterator[list[Call]]:
    """Yields a list that gains an entry at each call of `owner.name`, a module's function or a class's method."""
    original = getattr(owner, name)
    calls = []

    def timed(*arguments: Any, **named: Any) -> Any:
        started = time.perf_counter()
        result = original(*arguments, **named)
        calls.append(Call(started, time.perf_counter() - started))
        return result

    setattr(owner, name, timed)
    try:
        yield calls
    finally:
        setattr(owner, name, original)
