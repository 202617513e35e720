"""Whether a study's doses and outputs fit its equations."""

from collections.abc import Sequence

from gsadist.errors import InputError, suggest
from gsadist.models.doses import Dose
from gsadist.models.graph import Tier
from gsadist.models.ode import OdeModel, Scope
from gsadist.schema import located
from gsadist.study.outputs import Outputs


def check_doses(model: OdeModel, varied: Sequence[str], doses: Sequence[Dose]) -> None:
    scope = Scope(model, varied)
    for i, dose in enumerate(doses, 1):
        if dose.into not in model.states:
            raise InputError(
                f"doses[{i}].into: {dose.into!r} is not a state. {suggest(dose.into, model.states)}"
            )
        for key, text in dose.numbers.items():
            with located(f"doses[{i}].{key}"):
                node = scope.build(text)
                if node.tier > Tier.SAMPLE:
                    raise InputError("It may use parameters, but not time or states.")
                least = {"time": model.start, "every": 1e-300}.get(key, 0)
                if node.op == "number" and not node.value >= least:
                    bound = "above 0" if key == "every" else f"at least {least:g}"
                    raise InputError(f"It is {node.value:g}, but must be {bound}.")


def check_outputs(model: OdeModel, varied: Sequence[str], outputs: Outputs) -> None:
    reportable = [*model.reportable(), *varied]
    for name in outputs.compounds or ():
        if name not in reportable:
            raise InputError(
                f"outputs.compounds: The model has no output or state {name!r}. "
                f"{suggest(name, reportable)}"
            )
    if not (outputs.compounds or model.compounds):
        raise InputError("The model has nothing to report. Add [model.outputs].")
    if outputs.times and outputs.times[0] < model.start:
        raise InputError(
            f"outputs.times: {outputs.times[0]:g} is before the simulation starts, at "
            f"{model.start:g}. Remove it."
        )
    if model.states and not (outputs.times or outputs.metrics):
        raise InputError("outputs.times is required for a model with states: times = [1, 2, 4].")
