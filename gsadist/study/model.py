"""Turns a study's [model] table, whatever its kind, into a model with its `set` applied."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gsadist import cases
from gsadist.errors import InputError, suggest
from gsadist.models import function
from gsadist.models.expressions import as_text, names_in
from gsadist.models.function import FunctionModel, OutsideModel
from gsadist.models.ode import OdeModel
from gsadist.schema import located

Model = OdeModel | FunctionModel | OutsideModel

_SOURCES = ("builtin", "file", "python", "outside")
_EQUATIONS = ("parameters", "states", "definitions", "rates", "outputs", "units")
#: The keys that each kind takes, besides its own.
_KEYS = {
    "builtin": (*_EQUATIONS, "events", "set"),
    "file": (*_EQUATIONS, "events", "start", "set", "inputs"),
    "python": ("set", "units", "vectorized", "timeout"),
    "outside": ("units",),
    "": (*OdeModel.model_fields, "set"),
}


def resolve(table: Any, folder: Path, varied: Sequence[str]) -> tuple[Model, list[Any]]:
    """The model, and the doses that come with it."""
    if isinstance(table, Model):
        return table, []
    if isinstance(table, str | os.PathLike):
        table = {"builtin" if table in cases.NAMES else "file": table}
    if callable(table):
        table = {"python": table}
    if not isinstance(table, Mapping) or not table:
        raise InputError("model: Give equations, or one of `builtin`, `file` and `python`.")
    sources = [key for key in _SOURCES if key in table]
    if len(sources) > 1:
        raise InputError(f"model: Give only one of `{sources[0]}` and `{sources[1]}`.")
    kind = sources[0] if sources else ""
    keys = {key: value for key, value in table.items() if key != kind}
    for key, value in keys.items():
        if key not in _KEYS[kind]:
            known = _KEYS[kind] if kind else (*_SOURCES, *_KEYS[kind])
            raise InputError(f"model: Unknown key {key!r}. {suggest(key, known)}")
        is_table = key in (*_EQUATIONS, "set") or (key, kind) == ("inputs", "file")
        if is_table and not isinstance(value, Mapping):
            raise InputError(f"model.{key}: Expected a table of names, not {value!r:.60}.")
    overrides = keys.pop("set", {})
    source = table.get(kind, "")
    if not (isinstance(source, str | os.PathLike) or (kind == "python" and callable(source))):
        raise InputError(f"model.{kind}: Expected text in quotes, not {source!r:.60}.")
    model, doses = _build(kind, source, keys, folder, varied)
    with located("model.set"):
        return with_values(model, overrides), doses


def _build(
    kind: str, source: Any, keys: dict[str, Any], folder: Path, varied: Sequence[str]
) -> tuple[Model, list[Any]]:
    doses: list[Any] = []
    base: dict[str, Any] = {}
    if kind == "outside":
        with located("model", "."):
            return OutsideModel(name=source, **keys), doses
    if kind == "python":
        with located("model.python"):
            code = source if callable(source) else function.load(source, folder)
            return function.wrap(code, varied, **keys), doses
    if kind == "builtin":
        with located("model.builtin"):
            case = cases.study(source)
        base, doses = case["model"], case.get("doses", [])
    elif kind == "file":
        from gsadist.models.files import read_model

        base = read_model(folder / source, keys.pop("inputs", {}), keys.get("start"))
    # Equations written beside a file or a bundled model add to it.
    for key, value in keys.items():
        if key in _EQUATIONS:
            value = {**base.get(key, {}), **value}
        elif key == "events" and isinstance(value, list | tuple):
            value = [*base.get(key, []), *value]
        base[key] = value
    with located("model", "."):
        return OdeModel(**base), doses


def with_values(model: Model, values: Mapping[str, Any]) -> Model:
    """The model with some parameters or initial states replaced."""
    if not values:
        return model
    if isinstance(model, OutsideModel):
        raise InputError("An outside simulator's values are set in that simulator.")
    if isinstance(model, FunctionModel):
        return model.replace(parameters=model.parameters | dict(values))
    tables = {"parameters": dict(model.parameters), "states": dict(model.states)}
    for name, value in values.items():
        check_free(model, name)
        known = model.parameters | model.states
        if name not in known and name not in mentioned(model):
            raise InputError(f"The model has no parameter {name!r}. {suggest(name, known)}")
        tables["states" if name in model.states else "parameters"][name] = as_text(value)
    return model.replace(**tables)


def check_free(model: OdeModel, name: str) -> None:
    """Refuse a name whose value the model would overwrite."""
    if name in model.locked:
        raise InputError(f"{name!r} cannot be varied or set: {model.locked[name]}")
    if name in model.definitions or (
        name in model.outputs and name not in model.parameters | model.states
    ):
        text = (model.outputs | model.definitions)[name]
        raise InputError(
            f"{name!r} cannot be varied or set, since the model computes it as {text:.60}. "
            "Use a parameter that it depends on."
        )


def mentioned(model: OdeModel) -> set[str]:
    """Every name that the model's expressions read."""
    tables = (model.parameters, model.states, model.definitions, model.rates, model.outputs)
    texts = [text for table in tables for text in table.values()]
    texts += [text for event in model.events for text in (event.when, *event.set.values())]
    return {name for text in texts for name in names_in(text)}
