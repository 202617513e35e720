"""Turns an SBML model into equations.

A species that reactions change is a state holding its amount, so doses are amounts. As an output,
its id means what it does in SBML; `S_amount` and `S_concentration` say which is wanted.
"""

import math
from pathlib import Path
from typing import Any

from gsadist.errors import InputError, UnsupportedError
from gsadist.models.expressions import KEYWORDS, names_in
from gsadist.models.ode import AFTER, TIME
from gsadist.models.sbml.document import open_document
from gsadist.models.sbml.mathml import MathML, number
from gsadist.schema import located


def read(path: Path) -> dict[str, Any]:
    document = open_document(path)
    with located(str(path)):
        return _Translation(document.getModel()).run()


def _with_math(items: Any, key: str) -> dict[str, Any]:
    return {getattr(item, key)(): item.getMath() for item in items if item.isSetMath()}


class _Translation:
    def __init__(self, model: Any):
        self.model = model
        self.species = {item.getId(): item for item in model.species}
        self.reactions = {item.getId(): item for item in model.reactions}
        #: The written value of each compartment, parameter and named stoichiometry.
        self.values = {c.getId(): c.getSize() if c.isSetSize() else 1.0 for c in model.compartments}
        self.values |= {
            p.getId(): p.getValue() if p.isSetValue() else math.nan for p in model.parameters
        }
        self.assigned = _with_math((r for r in model.rules if r.isAssignment()), "getVariable")
        self.integrated = _with_math((r for r in model.rules if r.isRate()), "getVariable")
        self.initialised = _with_math(model.initial_assignments, "getSymbol")
        #: Per species: (reaction, sign, reference).
        self.changes: dict[str, list[tuple[str, str, Any]]] = {}
        for name, reaction in self.reactions.items():
            for sign, references in (("-", reaction.reactants), ("+", reaction.products)):
                for reference in references:
                    self._add_reference(name, sign, reference)
        self.events = [e for e in model.events if e.isSetTrigger() and e.getTrigger().isSetMath()]
        self.jumping = {
            v for e in self.events for v in _with_math(e.event_assignments, "getVariable")
        }
        self.ids = {*self.species, *self.values, *self.reactions}
        self.taken = {*self.ids, *KEYWORDS, TIME, AFTER}
        self.names: dict[tuple[str, str], str] = {}
        self.parameters: dict[str, str] = {}
        self.now = MathML(model, self.symbol, self.rate_of, TIME)
        self.at_start = MathML(model, self.start_of, lambda x: self.rate_of(x, True), "0")

    def _add_reference(self, reaction: str, sign: str, reference: Any) -> None:
        species = self.species.get(reference.getSpecies())
        if species is None:
            raise InputError(
                f"reaction {reaction} names {reference.getSpecies()}, which is no species."
            )
        if reference.isSetId() and not reference.isSetStoichiometryMath():
            self.values[reference.getId()] = reference.getStoichiometry()
        if not (species.getBoundaryCondition() or species.getConstant()):
            self.changes.setdefault(species.getId(), []).append((reaction, sign, reference))

    def name(self, sid: str, suffix: str = "") -> str:
        """An id's own name or one derived from it, with `_` added while it is taken."""
        if not suffix and sid not in (*KEYWORDS, TIME, AFTER):
            return sid
        if (sid, suffix) not in self.names:
            name = sid + suffix
            while name in self.taken:
                name += "_"
            self.taken.add(name)
            self.names[sid, suffix] = name
        return self.names[sid, suffix]

    def is_state(self, sid: str) -> bool:
        return sid not in self.assigned and any(
            sid in x for x in (self.integrated, self.changes, self.jumping)
        )

    def varies(self, sid: str) -> bool:
        return sid in self.assigned or self.is_state(sid)

    def divisor(self, sid: str) -> str | None:
        """The compartment to divide a species by, if it is held as an amount but read otherwise."""
        species = self.species.get(sid)
        if species is None or not self._is_concentration(species):
            return None
        if sid in self.assigned or sid in self.integrated:
            return None
        home = species.getCompartment()
        return home if self.is_state(sid) or self.varies(home) else None

    def _is_concentration(self, species: Any) -> bool:
        home = self.model.getCompartment(species.getCompartment())
        if home is None:
            raise InputError(f"species {species.getId()} is in no compartment of the model.")
        return not species.getHasOnlySubstanceUnits() and home.getSpatialDimensionsAsDouble() != 0

    def symbol(self, sid: str) -> str:
        if sid not in self.ids:
            raise InputError(f"{sid} is used but not defined.")
        home = self.divisor(sid)
        return f"({self.name(sid)} / {self.symbol(home)})" if home else self.name(sid)

    def start_of(self, sid: str) -> str:
        """What `symbol` is at time 0, from parameters alone."""
        if (
            self.symbol(sid) == self.name(sid)
            and not self.varies(sid)
            and sid not in self.reactions
        ):
            return self.name(sid)
        name = self.name(sid, "__0")
        if name not in self.parameters:
            self.parameters[name] = "0"  # so that a circle ends, and is then reported as one
            self.parameters[name] = self._start(sid)
        return name

    def _start(self, sid: str) -> str:
        if sid in self.reactions:
            return self._law(sid, self.at_start)
        if sid in self.assigned or sid in self.initialised:
            return self.at_start((self.initialised | self.assigned)[sid])
        if sid in self.values:
            value, by_size = self.values[sid], 0
        else:
            species = self.species[sid]
            as_amount = not species.isSetInitialConcentration()
            value = species.getInitialAmount() if as_amount else species.getInitialConcentration()
            by_size = int(not as_amount) - int(self._is_concentration(species))
        text = number(value)
        if self.is_state(sid) or self.divisor(sid):
            self.parameters[text := self.name(sid, "_initial")] = number(value)
        if by_size:
            size = self.start_of(self.species[sid].getCompartment())
            text = f"{text} {'*' if by_size > 0 else '/'} {size}"
        return text

    def _law(self, reaction: str, mathml: MathML) -> str:
        law = self.reactions[reaction].getKineticLaw()
        local = {}
        for parameter in law.local_parameters if self.model.getLevel() > 2 else law.parameters:
            name = local[parameter.getId()] = self.name(reaction, f"_{parameter.getId()}")
            self.parameters[name] = number(parameter.getValue())
        return mathml(law.getMath(), local) if law.isSetMath() else "0"

    def _rate(self, sid: str, mathml: MathML) -> str:
        """Of what the state holds."""
        if sid in self.integrated:
            return mathml(self.integrated[sid])
        terms = []
        for reaction, sign, reference in self.changes.get(sid, []):
            if reference.isSetStoichiometryMath() and reference.getStoichiometryMath().isSetMath():
                count = mathml(reference.getStoichiometryMath().getMath())
            elif reference.isSetId():
                count = mathml.symbol(reference.getId())
            else:
                stoichiometry = reference.getStoichiometry() / reference.getDenominator()
                count = number(stoichiometry if stoichiometry == stoichiometry else 1)
            terms.append(f"{sign} {count} * {mathml.symbol(reaction)}")
        if not terms:
            return "0"
        factor = self.species[sid].getConversionFactor() or self.model.getConversionFactor()
        return f"({' '.join(terms)})" + (f" * {mathml.symbol(factor)}" if factor else "")

    def rate_of(self, sid: str, at_start: bool = False) -> str:
        mathml, home = self.at_start if at_start else self.now, self.divisor(sid)
        if sid in self.assigned or sid in self.reactions:
            raise UnsupportedError(f"gsadist does not support rateOf({sid}), which a rule assigns.")
        if home is None:
            return f"({self._rate(sid, mathml)})"
        dilution = f"{mathml.symbol(sid)} * {self.rate_of(home, at_start)}"
        return f"(({self._rate(sid, mathml)} - {dilution}) / {mathml.symbol(home)})"

    def _event(self, event: Any) -> dict[str, Any]:
        trigger = event.getTrigger()
        when = self.now(trigger.getMath())
        if (
            len(self.events) > 1
            and not trigger.getPersistent()
            and set(names_in(when)) & self.jumping
        ):
            raise UnsupportedError("gsadist does not support events that cancel one another.")
        new = {
            sid: self.now(x)
            for sid, x in _with_math(event.event_assignments, "getVariable").items()
        }
        changes = {}
        for sid, text in new.items():
            home = self.divisor(sid)
            changes[self.name(sid)] = f"{text} * {self.symbol(home)}" if home else text
        # A change of volume leaves amounts as they were.
        for sid, species in self.species.items():
            home = species.getCompartment()
            if sid in self.integrated and home in new and self._is_concentration(species):
                changes[self.name(sid)] = (
                    f"{new.get(sid, self.name(sid))} * {self.symbol(home)} / {new[home]}"
                )
        return {
            "when": f"{when} != 0",
            "set": changes,
            "at_start": self.model.getLevel() > 2 and not trigger.getInitialValue(),
            "in_turn": not event.getUseValuesFromTriggerTime(),
        }

    def run(self) -> dict[str, Any]:
        states, rates, locked = (dict[str, str]() for _ in range(3))
        definitions = {self.name(r): self._law(r, self.now) for r in self.reactions}
        for sid in [*self.values, *self.species]:
            name, home = self.name(sid), self.divisor(sid)
            if sid in self.assigned:
                definitions[name] = self.now(self.assigned[sid])
            elif not self.is_state(sid) and not home:
                self.parameters[name] = self._start(sid)
            else:
                start = self.start_of(sid) + (f" * {self.start_of(home)}" if home else "")
                (states if self.is_state(sid) else self.parameters)[name] = start
                source = self.name(sid, "__0" if sid in self.initialised else "_initial")
                locked[name] = f"it changes over time. For its initial value, use {source}."
                if self.is_state(sid):
                    rates[name] = self._rate(sid, self.now)
        for sid, species in self.species.items():
            value, size = self.symbol(sid), self.symbol(species.getCompartment())
            is_concentration = self._is_concentration(species)
            amount = (
                self.name(sid) if self.divisor(sid) or not is_concentration else f"{value} * {size}"
            )
            definitions[self.name(sid, "_amount")] = amount
            definitions[self.name(sid, "_concentration")] = (
                value if is_concentration else f"{value} / {size}"
            )
        events = [self._event(event) for event in self.events]
        shown = [sid for sid in self.species if self.varies(sid)]
        shown = shown or [sid for sid in self.values if self.varies(sid)]
        return {
            "parameters": self.parameters,
            "states": states,
            "definitions": definitions,
            "rates": rates,
            "outputs": {self.name(sid): self.symbol(sid) for sid in shown},
            "events": events,
            "locked": locked,
        }
