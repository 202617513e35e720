"""A model as equations. Study files, MCSim files and SBML files all become an `OdeModel`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from gsadist.errors import InputError, suggest
from gsadist.models import expressions
from gsadist.models.graph import Graph, Node, Tier
from gsadist.schema import Record, located

MAX_STATES = 5000

#: Time, and the instant just after it, which decides what holds exactly at a switch.
TIME, AFTER = "t", "t_after"


def is_generated(name: str) -> bool:
    """Whether a file's reader made this name up, as it does x__1 for a later value of x."""
    return bool(re.search(r"__\d+$", name))


def _readable(text: str) -> str:
    expressions.names_in(text)
    return text


Expression = Annotated[str, BeforeValidator(expressions.as_text), AfterValidator(_readable)]


class Event(Record):
    """Sets states whenever `when`, a condition on time, becomes true or counts up."""

    when: Expression
    set: dict[str, Expression]
    at_start: bool = True  # whether a condition that holds from the start fires it
    in_turn: bool = True  # whether it sees what earlier events of the same instant did


class OdeModel(Record):
    """Parameters, initial states, named intermediates, rates and outputs, each an expression.

    >>> model = OdeModel(parameters={"k": 0.1}, states={"A": 5}, rates={"A": "-k * A"})
    >>> model.nominal()
    {'k': 0.1}
    """

    parameters: dict[str, Expression] = {}
    states: dict[str, Expression] = Field({}, max_length=MAX_STATES)
    definitions: dict[str, Expression] = {}
    rates: dict[str, Expression] = {}
    outputs: dict[str, Expression] = {}
    events: tuple[Event, ...] = ()
    start: float = 0.0
    units: dict[str, str] = {}
    #: The parameters that a model file leaves for a study to give as constants or schedules.
    inputs: tuple[str, ...] = ()
    #: Names that a study may neither vary nor set, each with the reason.
    locked: dict[str, str] = {}

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        seen: dict[str, str] = {}
        for table in ("parameters", "states", "definitions"):
            for name in getattr(self, table):
                if not expressions.is_name(name) or name in (TIME, AFTER):
                    raise InputError(f"{table}: {name!r} cannot be a name. Rename it.")
                if seen.setdefault(name, table) != table:
                    raise InputError(f"{name!r} is in both {seen[name]} and {table}. Rename one.")
        for name in [*self.rates, *(name for event in self.events for name in event.set)]:
            if name not in self.states:
                raise InputError(
                    f"{name!r} has a rate or an event but is not a state. Give it an initial "
                    f"value in [model.states]. {suggest(name, self.states)}"
                )
        for name in self.states:
            if name not in self.rates:
                raise InputError(f"State {name!r} has no rate. Add one to [model.rates].")
        return self

    @property
    def compounds(self) -> list[str]:
        """What is reported unless a study chooses."""
        return list(self.outputs or self.states)

    def reportable(self) -> list[str]:
        return list({**self.outputs, **self.states, **self.definitions, **self.parameters})

    def check(self, varied: Iterable[str]) -> None:
        """Raise InputError for an undefined name, a cycle, or a constant that is not one."""
        scope = Scope(self, varied)
        tables = {"rates": self.rates, "outputs": self.outputs}
        tables |= {f"events[{i + 1}]": {"when": e.when} | e.set for i, e in enumerate(self.events)}
        for table, entries in tables.items():
            for name, text in entries.items():
                with located(f"model.{table}.{name}"):
                    scope.build(text)
        for name in self.parameters:
            if scope[name].tier > Tier.SAMPLE:
                raise InputError(
                    f"model.parameters.{name} depends on time or on a state. "
                    "Move it to [model.definitions]."
                )
        Scope(self, varied, initial=True)

    def nominal(self, given: Mapping[str, float] | None = None) -> dict[str, float]:
        """Each parameter's value, with those in `given` replaced."""
        scope = Scope(self, (), values=given or {})
        return {name: scope[name].value for name in self.parameters}


class Scope:
    """A model's names as nodes of one graph, with `varied` parameters as leaves.

    With `initial`, time is the start and each state is its initial value.
    """

    def __init__(
        self,
        model: OdeModel,
        varied: Iterable[str],
        *,
        initial: bool = False,
        values: Mapping[str, float] | None = None,
        states: Mapping[str, Node] | None = None,
        graph: Graph | None = None,
    ):
        self.graph = graph = graph or Graph()
        self.nodes = {name: graph.number(x) for name, x in expressions.CONSTANTS.items()}
        # An output that shares its name with something else stays out of the namespace.
        places = dict.fromkeys(model.outputs, "outputs")
        for table in ("definitions", "states", "parameters"):
            places |= dict.fromkeys(getattr(model, table), table)
        given = {name: graph.leaf(name, Tier.SAMPLE) for name in varied}
        given |= {name: graph.number(x) for name, x in (values or {}).items()}
        for name in (TIME, AFTER):
            given[name] = graph.number(model.start) if initial else graph.leaf(name, Tier.TIME)
        if not initial:
            given |= states or {name: graph.leaf(name, Tier.STATE) for name in model.states}
        texts = {n: getattr(model, table)[n] for n, table in places.items() if n not in given}
        self.known = [*places, *given]
        self.nodes |= given
        needs = {name: expressions.names_in(text) for name, text in texts.items()}
        try:
            order = list(TopologicalSorter(needs).static_order())
        except CycleError as error:
            circle = " -> ".join(reversed(error.args[1]))
            raise InputError(f"The model's definitions are circular: {circle}.") from None
        for name in order:
            if name in texts:
                with located(f"model.{places[name]}.{name}"):
                    self.nodes[name] = self.build(texts[name])

    def __getitem__(self, name: str) -> Node:
        if name not in self.nodes:
            raise InputError(f"{name!r} is not defined. {suggest(name, self.known)}")
        return self.nodes[name]

    def build(self, text: str) -> Node:
        return expressions.build(text, self.graph, self.__getitem__)
