"""Doses: a bolus or an infusion into a state, once or repeated."""

from typing import Self

from pydantic import Field, model_validator

from gsadist.errors import InputError
from gsadist.models.ode import Expression
from gsadist.schema import Record


class Dose(Record):
    """`amount` goes into a state at `time`, over `duration`, `count` times at intervals `every`.

    >>> Dose(into="gut", amount="20 * BW", every=12, count=6).duration
    '0'
    """

    into: str
    amount: Expression
    time: Expression = "0"
    duration: Expression = "0"
    every: Expression | None = None
    count: int | None = Field(None, ge=1, le=1_000_000)

    @model_validator(mode="after")
    def _check_repeats(self) -> Self:
        if (self.count or 1) > 1 and self.every is None:
            raise InputError(f"A dose given {self.count} times needs `every`, its interval.")
        if self.every is not None and self.count is None:
            raise InputError("A dose with `every` needs `count`, the number of doses.")
        return self

    @property
    def numbers(self) -> dict[str, str]:
        """Its expressions, by key."""
        return self.model_dump(exclude={"into", "count"}, exclude_none=True)
