"""Keeps a driver that fails or hangs from ending a run in a traceback, in silence, or not at all."""

import os
import select
import signal
import socket
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple, Self

from perception.console import say
from perception.errors import UserError
from perception.formats.files import one_line
from perception.runtime.control.limits import SafetyStop

_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
_POLLING_PERIOD = 0.05  # Seconds.
_STALLED_CALL = 0.25  # Seconds after which a second signal interrupts a call.
_EXIT_DELAY = 2.0  # Seconds from a second signal until the process ends, whatever it is doing.
_INTERRUPTED_STATUS = 130


class _Call(NamedTuple):
    name: str
    started: float
    timeout: float

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started


@contextmanager
def reporting_driver_errors(action: str) -> Iterator[None]:
    """Turns whatever a driver raises into one message, which says where it was raised."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        origin = traceback.extract_tb(error.__traceback__)[-1]
        raise UserError(
            f"The driver failed in {action}, with {type(error).__name__}: {one_line(error).rstrip('.')} "
            f"({Path(origin.filename).name}, line {origin.lineno}). Check the arm's cables and power, and the driver."
        ) from error


class Watchdog:
    """While it is entered, a thread times the calls to the driver, and counts the signals that ask for a stop.

    The calls stay in the thread that made the driver, as some robots' libraries need. The first signal raises
    KeyboardInterrupt there. A second one does not cut a healthy stop short, but it ends one that hangs.
    """

    def __init__(self) -> None:
        self._call: _Call | None = None
        self._was_interrupted = False
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        # Python runs no handler while native code blocks, but it still writes each signal's number to this socket.
        receiver, sender = map(self._cleanup.enter_context, socket.socketpair())
        sender.setblocking(False)
        if threading.current_thread() is threading.main_thread():
            self._cleanup.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(sender.fileno()))
            for number in _STOP_SIGNALS:
                self._cleanup.callback(signal.signal, number, signal.signal(number, self._interrupt))
        finished = threading.Event()
        thread = threading.Thread(target=self._watch, args=(receiver, finished), daemon=True)
        thread.start()
        self._cleanup.callback(thread.join)
        self._cleanup.callback(finished.set)
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @contextmanager
    def timing(self, name: str, timeout: float) -> Iterator[None]:
        """Surrounds one call. Raises SafetyStop if it returns after more than `timeout` seconds."""
        call = _Call(name, time.monotonic(), timeout)
        self._call = call
        try:
            with reporting_driver_errors(name):
                yield
        finally:
            self._call = None
        if call.seconds > timeout:
            raise SafetyStop(
                f"Safety stop: the driver's {name} took {call.seconds:.1f} s. Check its cable, or the limit timeout."
            )

    def _interrupt(self, *_: object) -> None:
        call = self._call
        if not self._was_interrupted or (call and call.seconds > _STALLED_CALL):
            self._was_interrupted = True
            raise KeyboardInterrupt

    def _watch(self, signals: socket.socket, finished: threading.Event) -> None:
        reported = None
        num_signals = 0
        exit_time = float("inf")
        while not finished.is_set():
            if select.select([signals], [], [], _POLLING_PERIOD)[0]:
                num_signals += sum(number in _STOP_SIGNALS for number in signals.recv(64))
            if num_signals > 1:
                exit_time = min(exit_time, time.monotonic() + _EXIT_DELAY)
            if time.monotonic() > exit_time:
                say("The arm may not have been told to stop. Cut its power.")
                os._exit(_INTERRUPTED_STATUS)

            call = self._call
            if call and call is not reported and call.seconds > call.timeout:
                reported = call
                say(
                    f"The driver's {call.name} has not returned for {call.timeout:g} s, so the arm cannot be told to "
                    "stop. Cut the power. Ctrl-C twice ends this program."
                )
