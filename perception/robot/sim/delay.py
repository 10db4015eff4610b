"""Camera latency. Training, scoring and the simulated driver all delay their frames through this."""

from collections import defaultdict
from typing import Generic, TypeVar

T = TypeVar("T")


class DelayLine(Generic[T]):
    """Delivers each item a whole number of control steps after it was sent."""

    def __init__(self) -> None:
        self._step = 0
        self._in_flight: dict[int, list[T]] = defaultdict(list)

    def send(self, item: T, delay: int) -> None:
        """With a `delay` of 0 steps, the next `receive` returns the item."""
        self._in_flight[self._step + delay].append(item)

    def receive(self) -> list[T]:
        """The items that arrive at the present step, in the order of their sending."""
        return self._in_flight.pop(self._step, [])

    def advance(self) -> None:
        self._step += 1

    def clear(self) -> None:
        self._in_flight.clear()
