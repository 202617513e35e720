"""Calls a user's function on parameter rows, turning whatever goes wrong into failed runs."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gsadist.models.batch import Batch, Status

TIME_ARGUMENTS = ("t", "times", "time")
#: What an output is called when the function does not name it.
UNNAMED = "y"


class ShapeError(Exception):
    pass


class Row(np.ndarray):
    """Parameters by position, as SALib passes them, and also by name: x[0] or x["CL"]."""

    names: dict[str, int]
    fixed: dict[str, float]
    as_columns: bool

    def keys(self) -> list[str]:
        return [*self.names, *self.fixed]

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self.names or name in self.fixed else default

    def __getitem__(self, key: Any) -> Any:
        plain = self.view(np.ndarray)
        if not isinstance(key, str):
            return plain[key]
        if key in self.fixed:
            return self.fixed[key]
        return plain[:, self.names[key], None] if self.as_columns else plain.T[self.names[key]]

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array.view(np.ndarray)


@dataclass(frozen=True)
class Caller:
    function: Callable[..., Any]
    names: tuple[str, ...]
    fixed: dict[str, float]
    compounds: tuple[str, ...]
    times: tuple[float, ...]
    time_argument: str | None
    by_name: bool
    vectorized: bool

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.compounds), len(self.times) or 1

    def __call__(self, rows: np.ndarray) -> Batch:
        batch = Batch(np.empty((len(rows), *self.shape)), np.zeros(len(rows), np.uint8))
        self.fill(rows, batch)
        return batch.settle()

    def call(self, x: np.ndarray) -> Any:
        """The function's own result for one row, or for (row, parameter) if it is vectorized."""
        keys: dict[str, Any] = {}
        if self.time_argument:
            keys[self.time_argument] = np.array(self.times)
        if self.by_name:
            columns = x.T.copy() if self.vectorized else x.tolist()
            if self.vectorized and self.time_argument:
                columns = columns[..., None]  # so that parameters broadcast against times
            return self.function(
                **dict(zip(self.names, columns, strict=True)), **self.fixed, **keys
            )
        row = x.copy().view(Row)
        row.names, row.fixed = {name: i for i, name in enumerate(self.names)}, self.fixed
        row.as_columns = self.vectorized and bool(self.time_argument)
        code = getattr(self.function, "__code__", None)
        if keys and code and code.co_varnames[0] == self.time_argument:
            return self.function(*keys.values(), row)
        return self.function(row, **keys)

    def discover(self, row: np.ndarray) -> list[str] | str:
        """The names of the outputs, from a call at one row, or what went wrong and where."""
        try:
            with np.errstate(all="ignore"):
                return self._names(row)
        except ShapeError as error:
            return str(error)
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            own = next((frame for frame in frames if frame.filename != __file__), frames[-1])
            where = own.name if own.filename.startswith("<") else own.filename
            return f"{type(error).__name__}: {error} ({where}, line {own.lineno})"

    def _names(self, row: np.ndarray) -> list[str]:
        result = self.call(np.array([row] * (len(row) + 1)) if self.vectorized else row)
        if _is_named(result):
            return [str(key) for key in result.keys() if key not in TIME_ARGUMENTS]  # noqa: SIM118
        shape = np.shape(result)[self.vectorized :]
        if self.times and len(shape) == 2 and shape[0] == len(self.times) != shape[1]:
            raise ShapeError(f"its result is (time, compound), {shape}; return the transpose")
        count = shape[0] if len(shape) > bool(self.times) else 1
        return [f"{UNNAMED}{i + 1}" for i in range(count)] if count > 1 else [UNNAMED]

    def fill(self, rows: np.ndarray, batch: Batch) -> None:
        """Write each pending row's values and then its status, in order."""
        with np.errstate(all="ignore"):
            if not self.vectorized:
                for i in np.flatnonzero(batch.status == Status.PENDING).tolist():
                    self._attempt(rows, batch, i)
                return
            # Halving finds the rows to blame when a whole call fails.
            spans = [(0, len(rows))]
            while spans:
                start, stop = spans.pop()
                if not self._attempt(rows, batch, slice(start, stop)):
                    middle = (start + stop) // 2
                    spans += [(middle, stop), (start, middle)]

    def _attempt(self, rows: np.ndarray, batch: Batch, where: int | slice) -> bool:
        status, x = Status.OK, rows[where]
        try:
            if self.vectorized and not self.by_name and len(x) == x.shape[1]:
                # On a square array, a function that mistakes rows for columns would not fail.
                padded = np.empty((len(x) + 1, *self.shape))
                self._arrange(self.call(np.concatenate([x, x[:1]])), padded)
                batch.values[where] = padded[:-1]
            else:
                self._arrange(self.call(x), batch.values[where])
        except (Exception, SystemExit) as error:
            status = Status.WRONG_SHAPE if isinstance(error, ShapeError) else Status.EXCEPTION
            if status == Status.EXCEPTION and self.vectorized and len(x) > 1:
                return False
            name = "" if status == Status.WRONG_SHAPE else f"{type(error).__name__}: "
            batch.messages.setdefault(int(status), f"{name}{error}"[:300])
        batch.status[where] = status
        return True

    def _arrange(self, result: Any, into: np.ndarray) -> None:
        if isinstance(result, float) and into.size == 1:
            into[...] = result
        elif _is_named(result):
            for i, name in enumerate(self.compounds):
                if name not in result:
                    raise ShapeError(f"it has no output {name!r}")
                into[..., i, :] = _shaped(result[name], into[..., i, :].shape)
        else:
            into[...] = _shaped(result, into.shape)


def _is_named(result: Any) -> bool:
    """A dict or a DataFrame, but not a Series indexed by time."""
    return hasattr(result, "keys") and isinstance(next(iter(result.keys()), None), str)


def _shaped(result: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Only dimensions of length 1 may be missing or extra: nothing is broadcast or transposed."""
    wanted = tuple(n for n in shape if n != 1)
    try:
        array = np.asarray(result)
    except ValueError:
        raise ShapeError(f"expected shape {wanted}, got rows of unequal length") from None
    if array.dtype.kind not in "biuf":
        raise ShapeError(f"expected real numbers, got {result!r:.60}")
    if array.squeeze().shape != wanted:
        raise ShapeError(f"expected shape {wanted}, got {array.shape}")
    return array.reshape(shape)
