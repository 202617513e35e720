"""One writer at a time. A live writer keeps a small file fresh; a dead one's is taken over."""

import contextlib
import logging
import os
import socket
import threading
import time
import uuid
from typing import Any, Self

import psutil

from gsadist.errors import GsadistError, InputError
from gsadist.execution.location import LEASE, Location

log = logging.getLogger("gsadist")

BEAT_SECONDS = 2.0
#: A lease from another machine that stays unchanged this long has no living owner.
SILENCE_SECONDS = 30.0


def _machine() -> str:
    """Where process numbers have one meaning. Containers may share a host name."""
    with contextlib.suppress(OSError):
        return f"{socket.gethostname()} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()


def read(location: Location) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError):
        lease = location.read_json(LEASE)
        if isinstance(lease, dict) and {"machine", "pid", "born", "beat", "token"} <= set(lease):
            return lease
    return None


def is_alive(lease: dict[str, Any]) -> bool:
    """Exact on the writer's own machine; elsewhere, judged by the two clocks."""
    if lease["machine"] != _machine():
        return time.time() - lease["beat"] < SILENCE_SECONDS
    try:
        process = psutil.Process(lease["pid"])
        return abs(process.create_time() - lease["born"]) < 2 and process.status() != "zombie"
    except psutil.Error:
        return False


def holder(location: Location) -> dict[str, Any] | None:
    """The lease of the process that is writing, if one is."""
    lease = read(location)
    return lease if lease and is_alive(lease) else None


class Lease:
    """A context in which this process is the store's writer. `progress` goes out with each beat."""

    def __init__(self, location: Location):
        self.location, self.token = location, uuid.uuid4().hex
        self.progress: dict[str, Any] = {}
        self._lost = False
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._keep, daemon=True)

    def __enter__(self) -> Self:
        with self.location.guard("write to"), self._exclusively():
            if held := read(self.location):
                self._outlast(held)
            self._beat()
            if not self.location.is_local:
                time.sleep(0.25)  # Of two writers that start together, the later write wins.
            if (held := read(self.location)) and held["token"] != self.token:
                raise self._busy(held)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()
        if not self._lost:
            with contextlib.suppress(Exception):
                self.location.fs.rm_file(f"{self.location.path}/{LEASE}")
        if self.location.is_local:
            with contextlib.suppress(OSError):
                os.rmdir(self.location.path)  # only if nothing was ever stored

    def check(self) -> None:
        if self._lost:
            raise GsadistError(f"Another run took over {self.location} while this one was silent.")

    def _exclusively(self) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        if self.location.is_local:
            os.makedirs(self.location.path, exist_ok=True)
            # Not every platform and file system has locks; the read-back then decides.
            with contextlib.suppress(ImportError, OSError):
                import fcntl

                descriptor = os.open(self.location.path, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        return stack

    def _busy(self, held: dict[str, Any]) -> InputError:
        return InputError(
            f"{self.location} is being written by process {held['pid']} on "
            f"{held['machine'].split()[0]}. Wait for it, stop it, or choose another store."
        )

    def _outlast(self, held: dict[str, Any]) -> None:
        if held["machine"] == _machine():
            if is_alive(held):
                raise self._busy(held)
            return
        log.info(
            "Checking for up to %.0f s whether the store's last writer lives.", SILENCE_SECONDS
        )
        deadline = time.monotonic() + SILENCE_SECONDS
        while time.monotonic() < deadline and (now := read(self.location)):
            if now != held:
                raise self._busy(now)
            time.sleep(BEAT_SECONDS / 4)

    def _beat(self) -> None:
        owner = {"machine": _machine(), "pid": os.getpid(), "born": psutil.Process().create_time()}
        beat = {"token": self.token, "beat": time.time(), "progress": dict(self.progress)}
        self.location.write_json(LEASE, owner | beat)

    def _keep(self) -> None:
        while not self._lost and not self._done.wait(BEAT_SECONDS):
            # A failing disk or server is reported by the writes that matter.
            with contextlib.suppress(Exception):
                held = read(self.location)
                self._lost = held is not None and held["token"] != self.token
                if not self._lost:
                    self._beat()
