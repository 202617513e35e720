"""Finds or starts a Dask cluster, and feeds it tasks a few at a time."""

import logging
import os
import queue
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import dask
from dask.system import CPU_COUNT
from distributed import Client, Future, KilledWorker, LocalCluster, Security
from distributed.client import ClosedClientError
from distributed.comm import CommClosedError

from gsadist.errors import GsadistError, InputError
from gsadist.version import __version__

log = logging.getLogger("gsadist")

CONNECT_SECONDS = 10
_RESUBMISSIONS = 3
_LOCAL_SETTINGS = {
    # Tasks are short and alike; watching them and the machine only costs time.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.admin.system-monitor.interval": "10s",
    "distributed.admin.tick.interval": "1s",
    "distributed.scheduler.work-stealing": False,
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.scheduler.worker-ttl": None,
}


@contextmanager
def connect(client: Client | str | None = None, workers: int | None = None) -> Iterator[Client]:
    """The given client or scheduler address, else the current client, else a local cluster."""
    if client is not None and workers is not None:
        raise InputError("Give either a number of workers or a scheduler, not both.")
    if workers is not None and not 1 <= workers <= 4096:
        raise InputError(f"The number of workers must be from 1 to 4096, not {workers}.")
    if client is None and workers is None:
        try:
            client = Client.current()
        except ValueError:
            client = dask.config.get("scheduler-address", None)
    with ExitStack() as stack:
        if client is None:
            # Threads are enough: compiled models release the GIL, and functions get processes.
            stack.enter_context(dask.config.set(_LOCAL_SETTINGS))
            # Every error reaches the caller, so Dask need not print it too.
            chatter = logging.getLogger("distributed")
            stack.callback(chatter.setLevel, chatter.level)
            chatter.setLevel(logging.CRITICAL)
            _label_as_loopback()
            cluster = LocalCluster(
                n_workers=1,
                threads_per_worker=workers or CPU_COUNT,
                processes=False,
                # In memory alone, so that no other user of this machine can send it code.
                protocol="inproc://",
                dashboard_address="127.0.0.1:0",
                worker_dashboard_address="127.0.0.1:0",
                scheduler_kwargs={"dashboard": False},
                memory_limit=0,
                silence_logs=logging.CRITICAL,
            )
            client = stack.enter_context(Client(stack.enter_context(cluster), set_as_default=False))
        elif isinstance(client, str):
            client = stack.enter_context(_dial(client))
        assert isinstance(client, Client)
        try:
            yield client
        except (CancelledError, CommClosedError, KilledWorker, ClosedClientError) as error:
            raise GsadistError(
                f"The cluster stopped answering ({type(error).__name__}). Finished runs are kept; "
                "run the same command again to resume."
            ) from None


def _label_as_loopback() -> None:
    """Dask labels in-memory addresses with an IP that it finds by probing a public address."""
    from distributed.comm.inproc import global_manager

    global_manager._ip = global_manager._ip or "127.0.0.1"


def _dial(address: str) -> Client:
    """TLS files come from Dask's own configuration."""
    where = {"scheduler_file" if address.endswith(".json") else "address": address}
    if address.endswith(".json") and not os.path.exists(address):
        raise InputError(f"There is no scheduler file {address}. Start the scheduler first.")
    try:
        security = Security(require_encryption=True) if address.startswith("tls://") else None
        if security and not security.get_connection_args("client")["ssl_context"]:
            raise ValueError("Dask's configuration names no certificates")
        return Client(**where, timeout=CONNECT_SECONDS, set_as_default=False, security=security)
    except Exception as error:
        raise InputError(
            f"Cannot reach a Dask scheduler at {address}: {error}. Check that it is running, "
            "its address, and any TLS settings."
        ) from None


def check_workers(client: Client, url: str, revision: str | None = None) -> None:
    """Every worker needs this gsadist and, once there is a store, must see the same one."""
    wanted = __version__

    # Defined here so that it travels whole, even to a worker without gsadist.
    def inspect() -> str:
        try:
            from gsadist.execution.location import Location
            from gsadist.version import __version__ as own
        except ImportError as error:
            return f"cannot import gsadist ({error}). Install gsadist {wanted} there."
        if own != wanted:
            return f"has gsadist {own}, but this is {wanted}. Install the same version."
        try:
            if revision is None or (Location(url).attributes() or {}).get("revision") == revision:
                return ""
        except Exception as error:
            return f"cannot read the store: {error}"
        return f"does not see the store {url}. Use a shared file system or an s3:// URL."

    if not client.nthreads():
        log.info("Waiting for a worker to join the cluster.")
        client.wait_for_workers(1)
    for worker, problem in client.run(inspect, on_error="ignore").items():
        if problem:
            raise InputError(f"The worker {worker} {problem}")


def call(client: Client, function: Callable[..., Any], *args: Any) -> Any:
    return client.submit(partial(function, *args), pure=False, key=_key(function)).result()


def _key(function: Callable[..., Any]) -> str:
    return f"{getattr(function, 'func', function).__name__}-{uuid.uuid4().hex}"


def stream(
    client: Client,
    function: Callable[..., Any],
    shared: Any,
    items: Iterable[Any],
    stop: Callable[[], bool] = lambda: False,
) -> Iterator[tuple[Any, Any]]:
    """Yield (item, function(shared, item)) as tasks end, with only a short queue on the cluster.

    Once `stop` is true no more tasks start, and those under way are waited for.
    """
    waiting, ended = iter(items), queue.SimpleQueue[Future]()
    running: dict[Future, tuple[Any, int]] = {}
    window, measured = 0, -1e9

    def submit(item: Any, tries: int) -> None:
        future = client.submit(partial(function, shared, item), key=_key(function), pure=False)
        running[future] = item, tries
        future.add_done_callback(ended.put)

    try:
        while True:
            if client.status != "running":
                raise ClosedClientError
            if time.monotonic() - measured > 2:
                window, measured = 2 * max(threads(client), 1), time.monotonic()
            while (
                len(running) < window and not stop() and (item := next(waiting, None)) is not None
            ):
                submit(item, 0)
            if not running:
                return
            try:
                done = [ended.get(timeout=0.5)]
            except queue.Empty:
                continue
            done += [ended.get() for _ in range(ended.qsize())]
            for future in done:
                if future.status == "error" and isinstance(future.exception(), KilledWorker):
                    item, tries = running.pop(future)
                    if tries >= _RESUBMISSIONS:
                        future.result()
                    submit(item, tries + 1)
            done = [future for future in done if future in running]
            for future, result in zip(done, client.gather(done), strict=True):
                yield running.pop(future)[0], result
    finally:
        if running and client.status == "running":
            with suppress(Exception):
                client.cancel(list(running))


def threads(client: Client) -> int:
    return sum(client.nthreads().values())
