"""Turns MCSim's ordered statements into equations, by giving each assignment a name of its own.

Later values of x are x__1, x__2 and so on. Unlike in MCSim, a global defined from other
parameters follows them when they vary, and a name that Initialize overwrites is locked: either
would otherwise show a false sensitivity of 0.
"""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from itertools import count
from typing import Any

from gsadist.errors import InputError, UnsupportedError, listing, suggest
from gsadist.models.expressions import KEYWORDS, as_text, names_in, rename
from gsadist.models.mcsim import grammar
from gsadist.models.mcsim.arithmetic import Arithmetic
from gsadist.models.mcsim.schedules import is_schedule, schedule
from gsadist.models.ode import AFTER
from gsadist.schema import located

_DECLARATIONS = {"States": "state", "Outputs": "output", "Inputs": "input", "Forcings": "input"}
_BLOCKS = {"Initialize": "Initialize", "Scale": "Initialize", "Dynamics": "Dynamics",
           "CalcOutputs": "CalcOutputs"}  # fmt: skip
MAX_RANGE = 10_000


def translate(text: str, file: str, inputs: Mapping[str, Any], start: float) -> dict[str, Any]:
    return _Translation(file, float(start)).run(grammar.parse_model(text, file), inputs)


def _targets(target: Any) -> Iterator[tuple[str, int | None]]:
    """Each name that a target stands for, and its index."""
    name, *bounds = target.children
    if name in (*KEYWORDS, AFTER):
        raise InputError(f"{name} cannot be a name here. Rename it.")
    if not bounds:
        yield str(name), None
        return
    first, last = int(bounds[0]), int(bounds[-1])
    if not 0 <= last - first < MAX_RANGE:
        raise InputError(f"the range of {name} must rise, by less than {MAX_RANGE}.")
    yield from ((f"{name}_{i}", i) for i in range(first, last + 1))


class _Translation:
    def __init__(self, file: str, start: float):
        self.file, self.start = file, start
        self.kinds: dict[str, str] = {}
        self.parameters: dict[str, str] = {}
        self.definitions: dict[str, str] = {}
        #: Each global name's latest value before the simulation starts.
        self.initial: dict[str, str] = {}
        self.schedules: dict[str, tuple[str, Any]] = {}
        self.overwritten: list[str] = []
        self.renamed: dict[str, str] = {}

    def run(self, tree: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
        blocks: dict[str, list[Any]] = {}
        for item in tree.children:
            with self._at(item):
                if item.data == "block":
                    self._add_block(blocks, *item.children)
                elif item.data == "declaration":
                    self._declare(*item.children)
                else:
                    self._global(item)
        self._set_inputs(inputs)
        self._initialize(blocks.get("Initialize", []))
        events = self._expand_schedules()
        known = self.initial | {name: name for name in (*self._named("state"), *self.schedules)}
        rates = self._dynamics(blocks.get("Dynamics", []), known)
        self._calc_outputs(blocks.get("CalcOutputs", []), known)
        return self._keys(rates, known, events)

    def _named(self, kind: str) -> list[str]:
        return [name for name, own in self.kinds.items() if own == kind]

    def _at(self, tree: Any) -> AbstractContextManager[None]:
        return located(f"{self.file}, line {tree.meta.line}")

    def _define(self, table: dict[str, str], name: str, text: str) -> str:
        names = (f"{name}__{i}" for i in count(1))
        taken = (self.parameters, self.definitions, self.kinds, self.renamed)
        fresh = next(name for name in names if not any(name in known for known in taken))
        table[fresh] = text
        return fresh

    def _arithmetic(
        self, known: Mapping[str, str], time: str, index: int | None = None, derivative: Any = None
    ) -> Arithmetic:
        def read(name: str) -> str:
            if name in known:
                return known[name]
            if name in ("t", "time"):
                return time
            raise InputError(f"{name} is not defined before this. {suggest(name, known)}")

        def refuse(name: str) -> str:
            raise InputError("dt() can be used only in Dynamics.")

        return Arithmetic(read, derivative or refuse, index)

    def _add_block(self, blocks: dict[str, list[Any]], name: str, *statements: Any) -> None:
        if name not in _BLOCKS:
            raise InputError(f"there is no block {name}. {suggest(name, _BLOCKS)}")
        if _BLOCKS[name] in blocks:
            raise InputError(f"{name} appears twice.")
        blocks[_BLOCKS[name]] = [s for s in statements if s.data == "assignment"]

    def _declare(self, head: Any, *targets: Any) -> None:
        keyword = str(head.children[0])
        if keyword not in _DECLARATIONS:
            raise InputError(f"there is no list {keyword}. {suggest(keyword, _DECLARATIONS)}")
        for name, _ in (pair for target in targets for pair in _targets(target)):
            kind = _DECLARATIONS[keyword]
            if self.kinds.setdefault(name, kind) != kind or name == "t":
                raise InputError(
                    f"{name} is already {self.kinds[name] if name != 't' else 'time'}."
                )
            self.initial.setdefault(name, "0.0")

    def _global(self, statement: Any) -> None:
        target, value = statement.children[0], [*statement.children, None][1]
        if target.data == "rate":
            raise InputError("dt() can be assigned only in Dynamics.")
        for name, index in _targets(target):
            kind = self.kinds.setdefault(name, "parameter")
            if name in self.schedules or self.initial.get(name, "0.0") != "0.0":
                continue  # The first assignment wins.
            if value is not None and is_schedule(value):
                if kind != "input":
                    raise InputError(f"{name} has a schedule, so it must be among the Inputs.")
                self.schedules[name] = f"{self.file}, line {statement.meta.line}", value
                continue
            arithmetic = self._arithmetic(self.initial, repr(self.start), index)
            text = "0" if value is None else arithmetic(value).text
            if kind in ("parameter", "input") and name != "t":
                self.parameters[name], self.initial[name] = text, name
            else:
                self.initial[name] = self._define(self.parameters, name, text)

    def _set_inputs(self, inputs: Mapping[str, Any]) -> None:
        for name, value in inputs.items():
            if self.kinds.get(name) != "input":
                raise InputError(
                    f"model.inputs: {name!r} is not among the Inputs of {self.file}. "
                    f"{suggest(name, self._named('input'))}"
                )
            place = f"model.inputs.{name}"
            with located(place):
                text = as_text(value)
            self.schedules[name] = place, grammar.parse(text, place)
            if not isinstance(value, str):
                self.parameters[name] = text
                del self.schedules[name]
        for name in self._named("input"):
            if name in self.schedules:
                self.initial[name] = "0.0"
                if name in self.parameters:
                    moved = {name: self._define(self.parameters, name, self.parameters.pop(name))}
                    self.parameters = {k: rename(x, moved) for k, x in self.parameters.items()}
            else:
                self.initial[name] = name
                self.parameters.setdefault(name, "0")

    def _assignments(self, statements: list[Any]) -> Iterator[tuple[Any, bool, str, int | None]]:
        for statement in statements:
            target = statement.children[0]
            is_rate = target.data == "rate"
            with self._at(statement):
                names = list(_targets(target.children[0] if is_rate else target))
            yield from ((statement, is_rate, name, index) for name, index in names)

    def _initialize(self, statements: list[Any]) -> None:
        known, read, assigned = dict(self.initial), set[str](), set[str]()
        for statement, is_rate, name, index in self._assignments(statements):
            kind = self.kinds.get(name)
            with self._at(statement):
                text = self._arithmetic(known, repr(self.start), index)(statement.children[1]).text
            if is_rate or (kind == "state" and name in assigned) or name in self.schedules:
                continue
            read.update(names_in(text))
            if kind and name not in assigned and name not in read:
                self.overwritten.append(name)
            assigned.add(name)
            known[name] = self._define(self.parameters, name, text)
        self.initial = {name: known[name] for name in self.initial}

    def _expand_schedules(self) -> list[dict[str, Any]]:
        events = []
        for name, (place, tree) in self.schedules.items():
            # A study's schedule may use names that only the study defines.
            own = {str(t.children[0]) for t in tree.find_data("name")} - {"t", "time"}
            extra = {x: x for x in own if place.startswith("model.")}
            arithmetic = self._arithmetic(extra | self.initial, "t")
            with located(place):
                if is_schedule(tree):
                    self.definitions[name], more = schedule(
                        tree, arithmetic, self._named("state"), self.start
                    )
                    events += more
                else:
                    self.definitions[name] = arithmetic(tree).text
        return events

    def _dynamics(self, statements: list[Any], outer: dict[str, str]) -> dict[str, str]:
        assignments = list(self._assignments(statements))
        # MCSim reads what Dynamics has not yet assigned from its last call: in the limit, the
        # value at the end of this one.
        final = {
            (is_rate, name): f"{'dt_' * is_rate}{name}__last" for _, is_rate, name, _ in assignments
        }
        known = outer | {n: final[False, n] for n in self._named("output") if (False, n) in final}
        rates = {name: final.get((True, name), "") for name in self._named("state")}

        def derivative(name: str) -> str:
            if name not in rates:
                raise InputError(f"dt({name}) needs a state. {suggest(name, rates)}")
            return rates[name] or "0.0"

        for statement, is_rate, name, index in assignments:
            kind = self.kinds.get(name)
            with self._at(statement):
                text = self._arithmetic(known, "t", index, derivative)(statement.children[1]).text
                if is_rate:
                    derivative(name)
                    rates[name] = self._define(self.definitions, f"dt_{name}", text)
                elif kind == "state":
                    raise UnsupportedError(
                        f"Dynamics assigns the state {name}, whose effect depends on the solver. "
                        "Assign a local name instead."
                    )
                elif kind in (None, "output"):
                    known[name] = self._define(self.definitions, name, text)
        if missing := [name for name, rate in rates.items() if not rate]:
            raise InputError(f"{self.file}: Dynamics has no dt() for the state {listing(missing)}.")
        for (is_rate, name), last in final.items():
            if is_rate or self.kinds.get(name) == "output":
                self.renamed[last] = (rates if is_rate else known)[name]
        outer |= {name: known[name] for name in self._named("output")}
        return rates

    def _calc_outputs(self, statements: list[Any], known: dict[str, str]) -> None:
        for statement, is_rate, name, index in self._assignments(statements):
            with self._at(statement):
                if is_rate or self.kinds.get(name) not in (None, "output"):
                    raise InputError(f"CalcOutputs can assign only outputs and locals, not {name}.")
                text = self._arithmetic(known, "t", index)(statement.children[1]).text
            known[name] = self._define(self.definitions, name, text)

    def _free_sources(self, name: str) -> list[str]:
        """The parameters, free to vary, that a value is computed from."""
        found, queue = {}, [name]
        for current in queue:
            for source in names_in(self.parameters.get(current, "0")):
                is_free = source in self.kinds and source not in self.overwritten
                if source not in found:
                    found[source] = is_free
                    queue += [] if is_free else [source]
        return [source for source, is_free in found.items() if is_free]

    def _keys(
        self, rates: dict[str, str], known: dict[str, str], events: list[Any]
    ) -> dict[str, Any]:
        locked = dict.fromkeys(
            self.schedules, "it is an input with a schedule. Change it in [model.inputs]."
        )
        states = {name: self.initial[name] for name in rates}
        for name in self.overwritten:
            sources = listing(self._free_sources(self.initial[name]))
            remedy = f"Use {sources} instead" if sources else "Move its value out of Initialize"
            locked[name] = f"Initialize overwrites it. {remedy}."
            if name in self.parameters:
                # The plain name goes to the value that the simulation uses.
                self.renamed |= {name: f"{name}__0", self.initial[name]: name}
        read = {x for text in self.parameters.values() for x in names_in(text)}
        for name, value in states.items():
            if value in read and name not in locked:
                locked[name] = f"other values are computed from its start. Use {value} instead."
        keys: dict[str, Any] = {
            "parameters": {self.renamed.get(name, name): x for name, x in self.parameters.items()},
            "states": states,
            "definitions": self.definitions,
            "rates": rates,
            "outputs": {name: known[name] for name in self._named("output")},
        }
        for table in (*keys.values(), *(event["set"] for event in events)):
            table.update({name: rename(text, self.renamed) for name, text in table.items()})
        events = [event | {"when": rename(event["when"], self.renamed)} for event in events]
        inputs = [name for name in self._named("input") if name not in locked]
        return keys | {"events": events, "start": self.start, "locked": locked, "inputs": inputs}
