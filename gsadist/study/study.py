"""The validated study: a model, its uncertain parameters, the outputs that matter."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, SkipValidation

from gsadist import methods
from gsadist.errors import InputError, suggest
from gsadist.methods.options import Analysis
from gsadist.models.batch import Request, Window
from gsadist.models.doses import Dose
from gsadist.models.expressions import is_name, names_in
from gsadist.models.function import FunctionModel, OutsideModel
from gsadist.models.ode import AFTER, TIME, Expression, OdeModel
from gsadist.priors.distributions import NOTES, Prior
from gsadist.priors.joint import Correlation, Joint
from gsadist.schema import Record, digest, located, refuse_unknown_keys
from gsadist.study.checks import check_doses, check_outputs
from gsadist.study.model import Model, check_free, mentioned, resolve, with_values
from gsadist.study.outputs import Layout, Outputs
from gsadist.study.parameters import expand

MAX_PARAMETERS = 5000
MAX_DOSES = 5000
_KINDS: dict[str, type[Record]] = {
    "equations": OdeModel, "function": FunctionModel, "outside": OutsideModel
}  # fmt: skip


class Scenario(Record):
    """A variant of the model that runs on the same samples. Its doses replace the study's."""

    set: dict[str, Expression] = {}
    doses: tuple[Dose, ...] | None = Field(None, max_length=MAX_DOSES)


class Solver(Record):
    """The loosest tolerances to use. A run tightens them if its outputs need it."""

    rtol: float | None = Field(None, ge=1e-13, le=0.1)
    atol: float | None = Field(None, gt=0)


class Calibration(Record):
    level: Literal["pooled", "population"] = "pooled"
    priors: dict[str, Prior] = {}
    #: The parameters to calibrate; by default all that have a prior.
    parameters: tuple[str, ...] | None = None
    #: The bounds of the log-uniform prior on each compound's variance of log residuals.
    residual_variance: tuple[float, float] = (1e-4, 4.0)
    #: The shape and scale of the inverse-gamma prior on variances between groups.
    between_variance: tuple[float, float] = (2.25, 0.3125)
    chains: int | None = Field(None, ge=2, le=1024)
    warmup: int | None = Field(None, ge=20, le=10**7)
    draws: int | None = Field(None, ge=8, le=10**7)
    max_draws: int = Field(20_000, ge=8, le=10**7)


class Study(Record):
    """Takes the same keys as a study file; `model` may also be a function.

    >>> unit = {"distribution": "uniform", "low": 0, "high": 1}
    >>> study = Study(model={"outputs": {"y": "a + 2 * b"}}, parameters={"a": unit, "b": unit})
    >>> study.nominal
    {'a': 0.5, 'b': 0.5}
    """

    model: SkipValidation[Model]
    doses: tuple[Dose, ...] = Field((), max_length=MAX_DOSES)
    outputs: Outputs = Field(default_factory=Outputs)
    parameters: dict[str, Prior] = Field({}, max_length=MAX_PARAMETERS)
    correlations: tuple[Correlation, ...] = ()
    groups: dict[str, tuple[str, ...]] = {}
    scenarios: dict[str, Scenario] = Field({}, max_length=100)
    analysis: Analysis = Field(default_factory=Analysis)
    solver: Solver = Field(default_factory=Solver)
    calibration: Calibration = Field(default_factory=Calibration)
    title: str = ""

    def __init__(self, folder: Path = Path(), /, **keys: Any):
        """Paths among the keys are relative to `folder`."""
        refuse_unknown_keys(keys, type(self))
        keys["parameters"], groups = expand(keys.get("parameters", {}), folder)
        if groups:
            keys.setdefault("groups", groups)
        if isinstance(table := keys.get("calibration"), Mapping) and "priors" in table:
            keys["calibration"] = {**table, "priors": expand(table["priors"], folder)[0]}
        varied = list(keys["parameters"]) if isinstance(keys["parameters"], Mapping) else []
        keys["model"], doses = resolve(keys.get("model"), folder, varied)
        if doses:
            keys.setdefault("doses", doses)
        super().__init__(**keys)
        self._check()

    def with_analysis(self, **options: Any) -> Self:
        """A copy with some keys of [analysis] changed. Options that are None stay as they are."""
        changes = {key: value for key, value in options.items() if value is not None}
        with located("analysis", "."):
            analysis = self.analysis.replace(**changes)
        return self.replace(analysis=analysis) if changes else self

    @cached_property
    def joint(self) -> Joint:
        return Joint(self.parameters, self.correlations)

    @cached_property
    def method(self) -> methods.Method:
        if not self.parameters:
            raise InputError("The study has no uncertain parameters. Add some to [parameters].")
        return methods.choose(self.joint, self.analysis, self.groups)

    @cached_property
    def scenario_models(self) -> list[tuple[Model, tuple[Dose, ...]]]:
        """The model and doses of each scenario, or of the study alone."""
        found = []
        for name, scenario in self.scenarios.items():
            with located(f"scenarios.{name}"):
                if varied := set(scenario.set) & set(self.parameters):
                    raise InputError(
                        f"{varied.pop()!r} has a prior, so a scenario cannot set it. Multiply it "
                        "in the model by a fixed parameter, and set that."
                    )
                model = with_values(self.model, scenario.set)
            found.append((model, self.doses if scenario.doses is None else scenario.doses))
        return found or [(self.model, self.doses)]

    @property
    def calibration_priors(self) -> dict[str, Prior]:
        return self.parameters | self.calibration.priors

    @cached_property
    def defaults(self) -> dict[str, float]:
        """The prior's median for each uncertain parameter that the model gives no value."""
        own, priors = self.model.parameters, self.calibration_priors | self.parameters
        return {name: float(p.quantile(0.5)) for name, p in priors.items() if name not in own}

    @cached_property
    def nominal(self) -> dict[str, float]:
        """Each parameter's nominal value: the model's own, or else its prior's median."""
        return self.model.nominal(self.defaults) | self.defaults

    @cached_property
    def windows(self) -> dict[str, Window]:
        return self.outputs.windows(self.model.start)

    @cached_property
    def layout(self) -> Layout:
        compounds = self.outputs.compounds or self._default_compounds()
        return Layout(
            tuple(self.scenarios), tuple(compounds), self.outputs.times, tuple(self.windows)
        )

    @cached_property
    def ratios(self) -> dict[str, tuple[int, int]]:
        """Each ratio's label, and the positions of its two scenarios."""
        names, ratios = list(self.scenarios), {}
        for text in self.outputs.ratios:
            pair = [part.strip() for part in text.split("/")]
            if len(pair) != 2 or not set(pair) <= set(names):
                raise InputError(
                    f'outputs.ratios: Write {text!r} as "one / another", with two scenarios. '
                    f"{suggest(next((x for x in pair if x not in names), text), names)}"
                )
            ratios["/".join(pair)] = names.index(pair[0]), names.index(pair[1])
        return ratios

    def request(self, varied: Iterable[str]) -> Request:
        windows = tuple(self.windows.values())
        return Request(tuple(varied), self.layout.compounds, self.layout.times, windows)

    def _default_compounds(self) -> list[str]:
        if isinstance(self.model, OdeModel):
            return self.model.compounds
        if isinstance(self.model, OutsideModel):
            raise InputError("outputs.compounds must name the outside simulator's outputs.")
        names = list(self.parameters)
        model = self.scenario_models[0][0]
        assert isinstance(model, FunctionModel)
        draws = [[p.quantile(u) for p in self.parameters.values()] for u in (0.3, 0.7)]
        return model.compounds(
            names, [[self.nominal[n] for n in names], *draws], self.outputs.times
        )

    def check_varied(self, names: Iterable[str]) -> None:
        """Refuse names that cannot take values from outside, or that look misspelt."""
        model, names = self.model, list(names)
        if isinstance(model, FunctionModel):
            for function, _ in self.scenario_models:
                assert isinstance(function, FunctionModel)
                function.check([*names, *self.parameters])
        if not isinstance(model, OdeModel):
            return
        # An unused name is a mistake, unless there is no fixed parameter that it could stand for.
        fixed = [name for name in model.parameters if name not in self.parameters]
        for name in names:
            if name in model.states:
                raise InputError(
                    f"{name!r} is a state. To vary its initial value, give the prior another "
                    f'name, such as {name}_0, and add set = {{ {name} = "{name}_0" }} to [model].'
                )
            check_free(model, name)
            if not is_name(name) or name in (TIME, AFTER):
                raise InputError(f"{name!r} cannot be a parameter's name. Rename it.")
            unused = name not in model.parameters and name not in self._mentioned
            if unused and (fixed or name not in self.parameters):
                known = [*model.parameters, *(other for other in self.parameters if other != name)]
                raise InputError(
                    f"The model has no parameter {name!r}. {suggest(name, dict.fromkeys(known))}"
                )

    @cached_property
    def _mentioned(self) -> set[str]:
        names: set[str] = set()
        for model, doses in self.scenario_models:
            assert isinstance(model, OdeModel)
            names |= mentioned(model)
            names.update(
                name for dose in doses for x in dose.numbers.values() for name in names_in(x)
            )
        return names

    def _check(self) -> None:
        with located("parameters"):
            self.check_varied(self.parameters)
        with located("calibration.priors"):
            self.check_varied(self.calibration.priors)
        for model, doses in self.scenario_models:
            if isinstance(model, OdeModel):
                varied = [*self.parameters, *self.calibration.priors]
                model.check(varied)
                check_doses(model, varied, doses)
                check_outputs(model, varied, self.outputs)
            elif doses or self.outputs.metrics:
                raise InputError(
                    "Doses and PK metrics need a model given as equations. A Python function or "
                    "an outside simulator gives its own doses, and reports metrics as outputs."
                )
        if getattr(self.model, "time_argument", None) and not self.outputs.times:
            raise InputError("outputs.times is required, since the function takes times.")
        _ = self.windows, self.ratios, self.joint, self.parameters and self.method

    def record(self) -> dict[str, Any]:
        """The whole study as plain data, with nothing left to look up or run."""
        keys = self.model_dump(mode="json", exclude_defaults=True, exclude={"model"})
        kind = next(kind for kind, cls in _KINDS.items() if isinstance(self.model, cls))
        keys["model"] = {"kind": kind} | self.model.model_dump(mode="json", exclude_defaults=True)
        keys["outputs"] = keys.get("outputs", {}) | {"compounds": list(self.layout.compounds)}
        return keys

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        """The inverse of `record`. It reads no file and imports nothing."""
        keys = dict(record["model"])
        # Built here, since text in their place would name a file to read.
        tables = {name: Prior(**prior) for name, prior in record.get("parameters", {}).items()}
        resolved = {
            "model": _KINDS[keys.pop("kind")](**keys),
            "parameters": tables,
            "calibration": Calibration(**record.get("calibration", {})),
        }
        return cls(**{**record, **resolved})

    @cached_property
    def simulation(self) -> dict[str, Any]:
        """What decides the outputs of a parameter row, part by part."""
        record = self.record()
        ignored = ("units", "locked", "inputs", "timeout")
        return {
            "model": {key: value for key, value in record["model"].items() if key not in ignored},
            "doses": record.get("doses"),
            "scenarios": list(record.get("scenarios", {}).items()),
            "outputs": [self.layout.compounds, self.layout.times, list(self.windows.items())],
        }

    @cached_property
    def simulation_digest(self) -> str:
        medians = [(name, float(p.quantile(0.5))) for name, p in self.parameters.items()]
        return digest([self.simulation, self.defaults, medians])

    @cached_property
    def identity(self) -> dict[str, str]:
        """A hash of each part that a store may not change."""
        correlated = self.method.factors.blocks
        parts = self.simulation | {
            "priors": [
                (name, p.model_dump(exclude=NOTES, exclude_none=True))
                for name, p in self.parameters.items()
            ],
            "correlations": [self.joint.within(block).tolist() for block in correlated],
            "design (method, seed, groups or treatment of correlations)": self.method.identity(),
        }
        return {part: digest(value) for part, value in parts.items()}

    def __repr__(self) -> str:
        states = f"{len(self.model.states)} states, " if isinstance(self.model, OdeModel) else ""
        title = f"{self.title!r}: " if self.title else ""
        return f"<Study {title}{states}{len(self.parameters)} parameters, {self.analysis.method}>"

    __str__ = __repr__

    def _repr_html_(self) -> str:
        from gsadist.study.display import html, priors_frame

        return html(self, priors_frame(self.nominal, self.parameters))
