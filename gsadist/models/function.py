"""A model that is a Python function, or a simulator that runs outside gsadist."""

import hashlib
import importlib
import importlib.util
import inspect
import linecache
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from numbers import Real
from pathlib import Path
from types import CodeType
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from gsadist.errors import GsadistError, InputError, suggest
from gsadist.models import isolation
from gsadist.models.calling import TIME_ARGUMENTS, Caller
from gsadist.schema import Record


class _Opaque(Record):
    """A model whose equations gsadist does not see."""

    start: ClassVar[float] = 0.0
    states: ClassVar[dict[str, str]] = {}
    #: A function's defaults, and values fixed by `set`.
    parameters: dict[str, int | float] = {}
    units: dict[str, str] = {}

    def nominal(self, given: Mapping[str, float] | None = None) -> dict[str, float]:
        return self.parameters | dict(given or {})


class OutsideModel(_Opaque):
    """A simulator that gsadist cannot call. `name` tells one version of it from another."""

    name: str


class FunctionModel(_Opaque):
    """`function` is absent when the model comes from a store, which keeps only its `digest`."""

    name: str
    digest: str
    function: Callable[..., Any] | None = Field(None, exclude=True)
    #: The arguments that take parameters by name, or None if they arrive as one array.
    arguments: tuple[str, ...] | None
    takes_any: bool = False
    time_argument: str | None = None
    required: tuple[str, ...] = ()
    vectorized: bool = False
    timeout: float = Field(600, gt=0)

    def check(self, varied: Sequence[str]) -> None:
        if self.arguments is None:
            return
        for name in [*varied, *self.parameters]:
            if name not in self.arguments and not self.takes_any:
                raise InputError(
                    f"{self.name} has no argument {name!r}. {suggest(name, self.arguments)}"
                )
        for name in self.required:
            if name not in varied and name not in self.parameters:
                raise InputError(
                    f"The argument {name!r} of {self.name} has no value. Give it a prior in "
                    "[parameters], a default, or a value in the model's `set`."
                )

    def caller(
        self, names: Sequence[str], compounds: Sequence[str], times: Sequence[float]
    ) -> Caller:
        """A caller for rows that hold `names`."""
        if self.function is None:
            raise InputError(
                f"A store keeps only a hash of {self.name}, not its code. Pass the study itself."
            )
        fixed = {name: x for name, x in self.parameters.items() if name not in names}
        return Caller(
            self.function, tuple(names), fixed, tuple(compounds), tuple(times),
            self.time_argument, self.arguments is not None, self.vectorized,
        )  # fmt: skip

    def compounds(
        self, names: Sequence[str], rows: Sequence[Any], times: Sequence[float]
    ) -> list[str]:
        """The names of its outputs, from the first of `rows` at which it works."""
        caller, errors = self.caller(names, (), times), []
        for row in np.array(rows, float):
            try:
                found = isolation.apply(isolation.pack(caller.discover), row, self.timeout)
            except GsadistError:  # `simulate` can still call what cannot leave this process.
                found = caller.discover(row)
            if isinstance(found, list):
                return found
            errors.append(found)
        raise InputError(f"{self.name} fails at its nominal values: {errors[0]}.")


def wrap(function: Callable[..., Any], varied: Sequence[str], **options: Any) -> FunctionModel:
    """Read from a function's signature how it takes its parameters."""
    try:
        signature = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        raise InputError(f"Cannot read the signature of {function!r}. Wrap it in a def.") from None
    named = [p for p in signature if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    time = next((p.name for p in named if p.name in TIME_ARGUMENTS and p.name not in varied), None)
    named = [p for p in named if p.name != time]
    required = [p.name for p in named if p.default is p.empty]
    takes_any = any(p.kind == p.VAR_KEYWORD for p in signature)
    as_array = len(required) == 1 and not takes_any and not {p.name for p in named} & set(varied)
    defaults = {
        p.name: p.default
        for p in named
        if isinstance(p.default, Real)
        and not isinstance(p.default, bool)
        and math.isfinite(p.default)
    }
    return FunctionModel(
        name=getattr(function, "__name__", type(function).__name__),
        digest=hashlib.sha256(_source(function).encode()).hexdigest(),
        function=function,
        arguments=None if as_array else [p.name for p in named],
        takes_any=takes_any,
        time_argument=time,
        parameters={} if as_array else defaults,
        required=required,
        **options,
    )


def _source(function: Any) -> str:
    """Text that changes when the function is edited."""
    if isinstance(function, partial):
        return _source(function.func)
    try:
        return inspect.getsource(function if inspect.isroutine(function) else type(function))
    except (OSError, TypeError):
        pass
    code = function if isinstance(function, CodeType) else getattr(function, "__code__", None)
    if code is None:
        return getattr(function, "__qualname__", type(function).__qualname__)
    constants = [_source(c) if isinstance(c, CodeType) else repr(c) for c in code.co_consts]
    return f"{code.co_code.hex()} {code.co_names} {constants}"


def load(reference: str, folder: Path) -> Callable[..., Any]:
    """Import "file.py:f" or "package.module:f". This runs the user's code."""
    where, _, name = reference.rpartition(":")
    if not where or not name:
        raise InputError(f'Write {reference!r} as "file.py:function" or "package.module:function".')
    path = (folder / where).resolve()
    if where.endswith(".py") and not path.is_file():
        raise InputError(f"There is no file {path}.")
    beside = str(path.parent if where.endswith(".py") else folder.resolve())
    if beside not in sys.path:
        sys.path.append(beside)
    try:
        module = _run_file(path) if where.endswith(".py") else vars(importlib.import_module(where))
    except (Exception, SystemExit) as error:
        raise InputError(f"Importing {where} failed: {type(error).__name__}: {error}") from None
    if not callable(module.get(name)):
        known = [key for key, value in module.items() if callable(value)]
        raise InputError(f"{where} has no function {name!r}. {suggest(name, known)}")
    return module[name]


def _run_file(path: Path) -> dict[str, Any]:
    # Left out of sys.modules afterwards, its functions are pickled whole for workers without it.
    spec = importlib.util.spec_from_file_location(f"gsadist_model_{path.stem}", path)
    assert spec is not None
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    try:
        linecache.checkcache(str(path))
        exec(compile(path.read_bytes(), str(path), "exec"), vars(module))
    finally:
        del sys.modules[spec.name]
    return vars(module)
