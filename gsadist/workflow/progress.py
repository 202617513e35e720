"""Progress on stderr: a bar in a terminal or notebook, and plain log lines elsewhere."""

import logging
import sys
import time
from datetime import timedelta
from typing import Any, Self

log = logging.getLogger("gsadist")

LINE_SECONDS = 10.0


class Progress:
    """Counts towards `total`, of which `done` were done before."""

    def __init__(self, label: str, total: int, done: int, show: bool, unit: str = "runs"):
        self.label, self.total, self.done, self.unit = label, total, done, unit
        self.first, self.started = done, time.monotonic()
        self.reported = self.started
        self.bar: Any = None
        # A handler that writes for machines says so, and then gets lines even in a terminal.
        lines = any(getattr(handler, "wants_lines", False) for handler in log.handlers)
        self.wants_bar = show and not lines and (sys.stderr.isatty() or "ipykernel" in sys.modules)
        self.show = show

    def __enter__(self) -> Self:
        if self.wants_bar and self.done < self.total:
            from rich import progress
            from rich.console import Console

            self.bar = progress.Progress(
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(),
                progress.TextColumn("{task.completed:,}/{task.total:,} " + self.unit),
                progress.TimeRemainingColumn(),
                console=Console(stderr=True, force_jupyter=False, force_terminal=True),
                transient=True,
                refresh_per_second=4,
            )
            self.task = self.bar.add_task(self.label, total=self.total, completed=self.done)
            self.bar.start()
        elif self.done < self.total:
            self._report()
        return self

    def __exit__(self, *_: object) -> None:
        if self.bar:
            self.bar.stop()

    @property
    def state(self) -> dict[str, Any]:
        gained, spent = self.done - self.first, time.monotonic() - self.started
        left = round((self.total - self.done) * spent / gained, 1) if gained else None
        return {"done": self.done, "total": self.total, "seconds_left": left}

    def advance(self, amount: int) -> None:
        self.done += amount
        if self.bar:
            self.bar.update(self.task, completed=self.done)
        elif time.monotonic() - self.reported >= LINE_SECONDS:
            self._report()

    def _report(self) -> None:
        self.reported, state = time.monotonic(), self.state
        line = f"{self.label}: {self.done:,} of {self.total:,} {self.unit}"
        if state["seconds_left"] is not None:
            line += f", {timedelta(seconds=round(state['seconds_left']))} left"
        if log.isEnabledFor(logging.INFO):
            log.info(line, extra={"fields": {"event": "progress"} | state})
        elif self.show and self.done > self.first:
            print(line, file=sys.stderr, flush=True)
