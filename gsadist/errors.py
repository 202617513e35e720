"""The errors that gsadist raises on purpose. Each message names the cause and the remedy."""

import difflib
import importlib
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType


class GsadistError(Exception):
    """Something outside gsadist went wrong: a disk, a worker, a connection. Exit code 1."""


class InputError(GsadistError, ValueError):
    """A study, model, table, store or option cannot be used as it is. Exit code 2."""


class DamagedStoreError(InputError):
    """Stored data are missing or fail their checksum."""


class UnsupportedError(InputError):
    """A model file uses a feature that gsadist does not simulate."""


class ConvergenceWarning(UserWarning):
    """The budget ended before the requested convergence. Exit code 3."""


_quiet_lock = threading.RLock()


@contextmanager
def quiet() -> Iterator[None]:
    """Ignore a library's warnings.

    Filters are process-wide, so threads that did this at once could leave warnings off for good.
    """
    with _quiet_lock, warnings.catch_warnings(action="ignore"):
        yield


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of `known`, or lists them if none is near."""
    choices = list(known)
    lowered = {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(str(name).lower()[:100], lowered, n=1, cutoff=0.6)
    if near:
        return f"Did you mean {lowered[near[0]]!r}?"
    return f"Choose from {listing(choices)}." if choices else "There is none to choose from."


def listing(names: Iterable[object], limit: int = 20) -> str:
    """Names joined by commas, cut short after `limit`."""
    items = [str(name) for name in names]
    more = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + more


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"This needs the package {module!r}. In gsadist's source folder, run: "
            f'pip install ".[{extra}]"'
        ) from error
