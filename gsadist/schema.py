"""Validated, immutable records whose errors name the key at fault."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from gsadist.errors import InputError, suggest


class Record(BaseModel):
    """A table of a study file. Unknown keys are errors with a suggestion."""

    model_config = ConfigDict(
        frozen=True, allow_inf_nan=False, arbitrary_types_allowed=True, defer_build=True
    )

    def __init__(self, /, **keys: Any):
        try:
            super().__init__(**keys)
        except ValidationError as error:
            raise InputError(_describe(error)) from None

    # Marks this as pydantic's own constructor, so that nested records keep their location.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, keys: Any) -> Any:
        if isinstance(keys, dict):
            refuse_unknown_keys(keys, cls)
        return keys

    def replace(self, **changes: Any) -> Self:
        """A validated copy with some keys changed."""
        return type(self)(**{key: getattr(self, key) for key in self.model_fields_set} | changes)


def refuse_unknown_keys(keys: Iterable[str], kind: type[Record]) -> None:
    for key in keys:
        if key not in kind.model_fields:
            raise InputError(f"Unknown key {key!r}. {suggest(key, kind.model_fields)}")


def digest(value: Any) -> str:
    """A hash of plain data."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _describe(error: ValidationError) -> str:
    # Of a union's alternatives, the one that got furthest says most.
    first, *others = error.errors()
    rivals = [other for other in others if other["loc"][:2] == first["loc"][:2]]
    worst = max([first, *rivals], key=lambda e: (e["type"] == "value_error", len(e["loc"])))
    place = "".join(
        f"[{part + 1}]" if isinstance(part, int) else f".{part}"
        for part in worst["loc"]
        if "[" not in str(part)
    ).lstrip(".")
    if worst["type"] == "value_error":
        message = str(worst["ctx"]["error"])
    elif worst["type"] == "literal_error":
        known = re.findall("'([^']*)'", worst["ctx"]["expected"])
        message = f"{worst['input']!r:.60} is not a choice. {suggest(str(worst['input']), known)}"
    elif worst["type"] == "missing":
        message = "This key is required."
    elif worst["type"] in ("model_type", "dict_type"):
        message = f"Expected a table of keys, not {worst['input']!r:.60}."
    elif worst["type"] == "tuple_type":
        hint = f" Write [[{place}]], with double brackets." * isinstance(worst["input"], dict)
        message = f"Expected a list, not {worst['input']!r:.60}.{hint}"
    else:
        message = f"{worst['msg']}, not {worst['input']!r:.60}."
    return f"{place}: {message}" if place else message


@contextmanager
def located(place: str, joint: str = ": ") -> Iterator[None]:
    """Put `place` before the message of any InputError raised inside.

    With a `joint` of ".", a message that starts with a key becomes one longer key.
    """
    try:
        yield
    except InputError as error:
        keyed = re.match(r"[a-z_]+([.\[]\S*)?: ", str(error))
        raise type(error)(f"{place}{joint if keyed else ': '}{error}") from None
