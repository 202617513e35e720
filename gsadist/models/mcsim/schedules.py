"""MCSim's input schedules, as expressions of time and as events."""

from collections.abc import Container
from typing import Any

from lark import Token, Tree

from gsadist.errors import InputError, UnsupportedError
from gsadist.models.mcsim.arithmetic import Arithmetic
from gsadist.models.ode import AFTER

SCHEDULES = ("PerDose", "PerExp", "NDoses", "Spikes", "Events", "PerTransit")
_OPERATIONS = {"Add": "{state} + {value}", "Multiply": "{state} * {value}", "Replace": "{value}"}


def is_schedule(tree: Tree[Token]) -> bool:
    return tree.data == "call" and tree.children[0] in SCHEDULES


def schedule(
    tree: Any, arithmetic: Arithmetic, states: Container[str], start: float
) -> tuple[str, list[dict[str, Any]]]:
    """The input's value over time, and any events."""
    kind, *arguments = tree.children
    if kind == "PerTransit":
        raise UnsupportedError("gsadist does not support PerTransit. Add transit states instead.")
    if kind == "Events":
        return "0", _events(arguments, arithmetic, states, start)
    if kind in ("NDoses", "Spikes"):
        levels, times = ([arithmetic(x).text for x in part] for part in _lists(kind, arguments, 2))
        if kind == "Spikes":
            return " + ".join(f"{x} * (t == {at})" for x, at in zip(levels, times, strict=True)), []
        # The first level also holds before its time.
        edges = ["-1e999", *times[1:], "1e999"]
        spans = zip(levels, edges, edges[1:], strict=False)
        return " + ".join(f"{x} * ({a} <= {AFTER} < {b})" for x, a, b in spans), []
    if len(arguments) != 4:
        last = "duration" if kind == "PerDose" else "rate"
        raise InputError(f"{kind} takes (level, period, start, {last}).")
    level, period, first, last = (arithmetic(x).text for x in arguments)
    latest = f"({first} + {period} * floor(({AFTER} - {first}) / {period}))"
    begun = f"{period} > 0 and {AFTER} >= {first}"
    if kind == "PerDose":
        return f"{level} if {begun} and {AFTER} < {latest} + {last} else 0", []
    return f"{level} * exp(-{last} * (t - {latest})) if {begun} else 0", []


def _lists(kind: str, arguments: list[Any], parts: int) -> list[list[Any]]:
    """The lists that follow a count."""
    count, rest = divmod(len(arguments) - 1, parts)
    if rest or count < 1 or arguments[0].children != [str(count)]:
        raise InputError(f"{kind} takes a count n, then {parts} lists of n entries each.")
    return [arguments[1 + i * count :][:count] for i in range(parts)]


def _events(
    arguments: list[Any], arithmetic: Arithmetic, states: Container[str], start: float
) -> list[dict[str, Any]]:
    state = arithmetic.name_of(arguments[0]) if arguments else ""
    if state not in states:
        raise InputError(f"Events starts with the name of a state, not {state!r}.")
    events = []
    for time, operation, value in zip(*_lists("Events", arguments[1:], 3), strict=True):
        if operation.children[0] not in _OPERATIONS:
            raise InputError("an event's operation is Add, Multiply or Replace.")
        at = arithmetic(time).text
        change = _OPERATIONS[operation.children[0]].format(
            state=state, value=arithmetic(value).text
        )
        events.append({"when": f"t >= {at} and {at} >= {start!r}", "set": {state: change}})
    return events
