"""Defers stop signals until the current step has ended and the run is saved."""

import signal
import threading
import time
from types import FrameType
from typing import Any, Self

# Windows has neither, and the exit status uses the POSIX numbers there too.
SIGHUP: int = getattr(signal, "SIGHUP", 1)
SIGPIPE: int = getattr(signal, "SIGPIPE", 13)
SIGBREAK: int = getattr(signal, "SIGBREAK", 21)  # Ctrl-Break, only on Windows
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, SIGHUP, SIGPIPE, SIGBREAK)
DEBOUNCE_SECONDS = 1.0  # a wrapper such as `timeout` delivers one signal twice


class DeferredSignalHandler:
    """Inside `with`, a signal only sets `received_signal`. A second SIGINT raises at once."""

    def __init__(self) -> None:
        self.received_signal = 0
        self._received_time = 0.0
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is not threading.main_thread():
            return self  # only the main thread can set handlers
        numbers: list[int] = [signal.SIGINT, signal.SIGTERM]
        if hasattr(signal, "SIGBREAK"):
            numbers.append(SIGBREAK)
        # `nohup` ignores SIGHUP so that the process outlives its terminal.
        if hasattr(signal, "SIGHUP") and signal.getsignal(SIGHUP) != signal.SIG_IGN:
            numbers.append(SIGHUP)
        self._previous_handlers = {n: signal.signal(n, self.request_stop) for n in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)  # None if not set from Python

    def request_stop(self, number: int, _frame: FrameType | None = None) -> None:
        if not self.received_signal:
            self.received_signal, self._received_time = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._received_time > DEBOUNCE_SECONDS:
            raise KeyboardInterrupt
