"""Runs a Python function in a process of its own, so that a hang or a crash fails one run.

Each thread that calls it has one such process, which also frees functions from the GIL. Results
go through a memory-mapped file row by row, so those before a crash survive it.
"""

import contextlib
import os
import pickle
import queue
import subprocess
import sys
import tempfile
import threading
import time
from typing import IO, Any

import numpy as np

from gsadist.errors import GsadistError, InputError
from gsadist.models.batch import REASONS, Batch, Status

_START_SECONDS = 300
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
#: A process with nothing to do for this long exits.
_IDLE_SECONDS = 20
_idle: queue.LifoQueue["_Process"] = queue.LifoQueue()


def pack(anything: Any) -> bytes:
    """Pickle a user's function, or what holds one."""
    import cloudpickle

    try:
        return cloudpickle.dumps(anything)
    except Exception as error:
        raise InputError(
            f"The model's function cannot be sent to other processes ({error}). Create open "
            "files, locks and connections inside it."
        ) from None


def _views(path: str, count: int, width: int, shape: tuple[int, int]) -> tuple[np.ndarray, Batch]:
    sizes = np.cumsum([count * width * 8, count * shape[0] * shape[1] * 8, count])
    memory = np.asarray(np.memmap(path, np.uint8, "r+", shape=int(sizes[-1])))
    rows, values, status = np.split(memory, sizes[:-1])
    return rows.view(float).reshape(count, width), Batch(
        values.view(float).reshape(-1, *shape), status
    )


class _Process:
    def __init__(self) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import _serve; _serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=_ONE_THREAD | os.environ,
            start_new_session=True,
        )
        self.replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.payload: bytes | None = None
        self.used = time.monotonic()
        threading.Thread(
            target=_relay, args=(self.process.stdout, self.replies), daemon=True
        ).start()

    def send(self, *message: Any) -> None:
        assert self.process.stdin is not None
        try:
            pickle.dump(message, self.process.stdin)
            self.process.stdin.flush()
        except OSError:
            pass  # The relay reports that the process has gone.

    def load(self, payload: bytes) -> None:
        if payload != self.payload:
            self.send("load", payload, sys.path, os.getcwd())
            if (reply := self.replies.get(timeout=_START_SECONDS)) != "":
                self.kill()
                raise GsadistError(f"A worker could not load the model's function: {reply}")
            self.payload = payload

    def wait(self, status: np.ndarray, timeout: float) -> Any:
        """The reply, or the Status that says why there is none."""
        done, since = -1, time.monotonic()
        while True:
            try:
                reply = self.replies.get(timeout=min(timeout / 4, 1))
            except queue.Empty:
                if (now := int(np.count_nonzero(status))) != done:
                    done, since = now, time.monotonic()
                elif time.monotonic() - since > timeout:
                    return Status.TIMED_OUT
            else:
                return Status.CRASHED if reply is None else reply

    def release(self) -> None:
        self.used = time.monotonic()
        _idle.put(self)

    def kill(self) -> None:
        import psutil

        try:
            family = psutil.Process(self.process.pid).children(recursive=True)
        except psutil.Error:
            family = []
        for process in (self.process, *family):
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait()


def _relay(stream: IO[bytes], messages: "queue.SimpleQueue[Any]") -> None:
    with contextlib.suppress(EOFError, OSError, pickle.UnpicklingError), stream:
        while True:
            messages.put(pickle.load(stream))
    messages.put(None)


def _borrow() -> _Process:
    with contextlib.suppress(queue.Empty):
        while True:
            child = _idle.get_nowait()
            if time.monotonic() - child.used < _IDLE_SECONDS / 2 and child.process.poll() is None:
                return child
            child.kill()
    return _Process()


def call(
    payload: bytes, rows: np.ndarray, shape: tuple[int, int], timeout: float, vectorized: bool
) -> Batch:
    """Evaluate a pickled `Caller`, whose results have `shape`, on `rows`."""
    with tempfile.TemporaryDirectory(prefix="gsadist-", ignore_cleanup_errors=True) as folder:
        layout = (os.path.join(folder, "batch"), len(rows), rows.shape[1], shape)
        with open(layout[0], "wb") as file:
            # Written out in full: a sparse file on a full disk would crash whoever maps it.
            file.write(np.ascontiguousarray(rows, float).data)
            file.write(bytes(len(rows) * (8 * shape[0] * shape[1] + 1)))
        _, shared = _views(*layout)
        spans = [(0, len(rows))]
        while spans:
            start, stop = spans.pop()
            child = _borrow()
            child.load(payload)
            child.send("call", layout, start, stop)
            outcome = child.wait(shared.status, timeout)
            if isinstance(outcome, dict):
                shared.messages = outcome | shared.messages
                child.release()
                continue
            child.kill()
            pending = start + np.flatnonzero(shared.status[start:stop] == Status.PENDING)
            if len(pending) > 1 and vectorized:
                middle = (pending[0] + stop) // 2
                spans += [(middle, stop), (pending[0], middle)]
            elif len(pending):
                shared.status[pending[0]] = outcome
                spans += [(pending[1], stop)] if len(pending) > 1 else []
        return Batch(shared.values.copy(), shared.status.copy(), shared.messages).settle()


def apply(payload: bytes, argument: Any, timeout: float = np.inf) -> Any:
    """What a pickled function returns for `argument`, or as text why it returned nothing."""
    child = _borrow()
    child.load(payload)
    child.send("apply", argument)
    outcome = child.wait(np.zeros(1), timeout)
    if isinstance(outcome, Status):
        child.kill()
        return REASONS[outcome]
    child.release()
    return outcome


def _serve() -> None:
    # The function may print or read, so the pipes move out of its way.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen() -> None:
        _relay(requests, inbox)
        os._exit(0)  # The parent has gone, and a hung function must not outlive it.

    threading.Thread(target=listen, daemon=True).start()
    caller: Any = None
    with contextlib.suppress(queue.Empty):
        while message := inbox.get(timeout=_IDLE_SECONDS):
            reply: Any
            match message:
                case "load", payload, search_path, folder:  # Replies with the error, or "".
                    try:
                        sys.path[:] = search_path
                        os.chdir(folder)
                        caller, reply = pickle.loads(payload), ""
                    except Exception as error:
                        reply = f"{type(error).__name__}: {error}"
                case "apply", argument:
                    reply = caller(argument)
                case "call", layout, start, stop:  # Replies with the failures' messages.
                    (rows, batch), span = _views(*layout), slice(start, stop)
                    part = Batch(batch.values[span], batch.status[span])
                    caller.fill(rows[span], part)
                    reply = part.messages
            sys.stdout.flush()
            pickle.dump(reply, replies)
            replies.flush()
    os._exit(0)
