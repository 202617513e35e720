"""When a run must stop early: its budgets, or a request from outside."""

import math
import signal
import threading
import time
from typing import Any, Self

from gsadist.errors import GsadistError, InputError


class Budget:
    """While entered in the main thread, a first SIGTERM lets the tasks under way finish."""

    def __init__(self, max_runs: int | None = None, max_seconds: float | None = None):
        for name, limit in (("runs", max_runs), ("seconds", max_seconds)):
            if limit is not None and not limit > 0:
                raise InputError(f"The budget of {name} must be above 0, not {limit}.")
        self.runs_left = max_runs or math.inf
        self.deadline = time.monotonic() + (max_seconds or math.inf)
        self.terminated = False
        self._previous: Any = None

    def __enter__(self) -> Self:
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            self._previous = signal.signal(signal.SIGTERM, self._terminate)
        return self

    def __exit__(self, *_: object) -> None:
        if self._previous is not None:
            signal.signal(signal.SIGTERM, self._previous)

    def _terminate(self, *_: object) -> None:
        self.terminated = True
        signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def is_over(self) -> bool:
        return self.terminated or time.monotonic() >= self.deadline

    def raise_if_terminated(self) -> None:
        if self.terminated:
            raise GsadistError(
                "Stopped by SIGTERM. Finished work is kept; run the same command again to resume."
            )
