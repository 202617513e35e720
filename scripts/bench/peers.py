"""Other solvers, each as a function from a table and tolerances to (row, compound, time)."""

import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import libsbml
import numpy as np
import pandas as pd
import roadrunner

import gsadist as gs
from gsadist.models.graph import OPERATIONS, Node, Tier, walk
from gsadist.models.ode import Scope

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "pow": "^", "lt": "<", "le": "<="}
_FORMS = {op: f"({{}} {sign} {{}})" for op, sign in (_INFIX | {"eq": "==", "ne": "!="}).items()}
_FORMS |= {"neg": "(-{})", "log": "ln({})", "select": "piecewise({1}, {0}, {2})"}


class RoadRunner:
    """The study's equations as SBML rate rules, solved by CVODE.

    It gets the same head start as gsadist: states that reach no output are dropped, and whatever
    depends on parameters alone is computed beforehand. Doses must be boluses from time 0.
    """

    def __init__(self, study: gs.Study):
        model, varied = study.model, list(study.parameters)
        scope = Scope(model, varied)
        initial = Scope(model, varied, graph=scope.graph, initial=True)
        self.times = [0, *study.layout.times]
        outputs = [scope.build(model.outputs.get(c, c)) for c in study.layout.compounds]
        rates: dict[Node, Node] = {}
        while fresh := [
            node
            for node in walk([*outputs, *rates.values()])
            if node.op == "leaf" and node.tier == Tier.STATE and node not in rates
        ]:
            rates |= {state: scope.build(model.rates[state.value]) for state in fresh}

        document = libsbml.SBMLDocument(3, 2)
        self.sbml = document.createModel()
        #: What is set before each run.
        self.given = {self._declare(f"s{x.index}"): initial[x.value] for x in rates}
        texts = self._formulas([*outputs, *rates.values()])
        for state, rate in rates.items():
            self._equate(self.sbml.createRateRule(), f"s{state.index}", texts[rate])
        for i, output in enumerate(outputs):
            self._equate(self.sbml.createAssignmentRule(), self._declare(f"y{i}"), texts[output])
        for i, dose in enumerate(study.doses):
            into, amount = f"s{scope[dose.into].index}", scope.build(dose.amount)
            self.given[into] += amount
            if dose.every:
                due, each = self._declare(f"due{i}"), self._declare(f"amount{i}")
                self.given |= {due: scope.build(dose.every), each: amount}
                event = self.sbml.createEvent()
                event.createTrigger().setMath(libsbml.parseL3Formula(f"time >= {due}"))
                event.getTrigger().setPersistent(True)
                event.getTrigger().setInitialValue(True)
                event.setUseValuesFromTriggerTime(True)
                self._equate(event.createEventAssignment(), into, f"{into} + {each}")
                self._equate(event.createEventAssignment(), due, f"{due} + {dose.every}")
        self.runner = roadrunner.RoadRunner(libsbml.writeSBMLToString(document))
        self.runner.timeCourseSelections = [f"y{i}" for i in range(len(outputs))]
        self.runner.integrator.maximum_num_steps = 1_000_000
        ids = self.runner.model.getGlobalParameterIds()
        self.places = np.array([ids.index(name) for name in self.given], np.int32)

    def _declare(self, name: str) -> str:
        parameter = self.sbml.createParameter()
        parameter.setId(name)
        parameter.setConstant(False)
        parameter.setValue(1)
        return name

    def _equate(self, rule: libsbml.SBase, name: str, formula: str) -> None:
        rule.setVariable(name)
        rule.setMath(libsbml.parseL3Formula(formula))

    def _formulas(self, roots: list[Node]) -> dict[Node, str]:
        nodes = walk(roots, lambda node: node.tier <= Tier.SAMPLE)
        uses = Counter(arg for node in nodes for arg in node.args)
        texts: dict[Node, str] = {}
        for node in nodes:
            if node.op == "number":
                texts[node] = f"({node.value!r})"
            elif node.tier == Tier.SAMPLE:
                texts[node] = self._declare(f"p{node.index}")
                self.given[texts[node]] = node
            elif node.op == "leaf":
                texts[node] = "time" if node.tier == Tier.TIME else f"s{node.index}"
            else:
                form = _FORMS.get(node.op, f"{node.op}({', '.join(['{}'] * len(node.args))})")
                texts[node] = form.format(*(texts[arg] for arg in node.args))
                if uses[node] > 1:
                    name = self._declare(f"d{node.index}")
                    self._equate(self.sbml.createAssignmentRule(), name, texts[node])
                    texts[node] = name
        return texts

    def __call__(self, table: pd.DataFrame, rtol: float, atol: float) -> np.ndarray:
        values: dict[Node, np.ndarray] = {}
        for node in walk(self.given.values()):
            if node.args:
                apply = np.where if node.op == "select" else OPERATIONS[node.op]
                values[node] = 1.0 * apply(*(values[arg] for arg in node.args))
            else:
                values[node] = table[node.value].values if node.op == "leaf" else node.value
        rows = np.column_stack(
            [np.broadcast_to(values[x], len(table)) for x in self.given.values()]
        )
        runner, results = self.runner, []
        runner.integrator.relative_tolerance, runner.integrator.absolute_tolerance = rtol, atol
        for row in rows:
            runner.model.setTime(0)
            runner.model.setGlobalParameterValues(self.places, row)
            results.append(np.array(runner.simulate(times=self.times))[1:].T)
        return np.array(results)


class McSim:
    """A built GNU MCSim executable, driven by SetPoints. Its time includes text files."""

    def __init__(self, study: gs.Study, executable: Path, fixed: dict[str, float]):
        self.layout, self.executable, self.fixed = study.layout, executable.resolve(), fixed

    def __call__(self, table: pd.DataFrame, rtol: float, atol: float) -> np.ndarray:
        times = ", ".join(map(str, self.layout.times))
        lines = [
            f"Integrate(Lsodes, {rtol}, {atol}, 1);",
            f'SetPoints("out.txt", "points.txt", 0, {", ".join(table)});',
            "Simulation {",
            *(f"{name} = {value};" for name, value in self.fixed.items()),
            *(f"Print({compound}, {times});" for compound in self.layout.compounds),
            "}\nEnd.\n",
        ]
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "run.in").write_text("\n".join(lines))
            rows = np.column_stack([np.arange(len(table)), table.values])
            np.savetxt(Path(folder, "points.txt"), rows, "%.10g", header="values", comments="")
            subprocess.run([self.executable, "run.in"], cwd=folder, check=True, capture_output=True)
            written = pd.read_csv(Path(folder, "out.txt"), sep="\t", index_col=0)
        values = written.reindex(range(len(table))).values  # It omits the runs that fail.
        return values[:, table.shape[1] :].reshape(len(table), *self.layout.shape[1:])
