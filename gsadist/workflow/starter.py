"""Writes a study file to edit: a bundled study, a starter for a model file, or a posterior."""

import json
import math
import os
import re
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gsadist import cases
from gsadist.errors import InputError, suggest
from gsadist.models.expressions import names_in
from gsadist.models.files import read_model
from gsadist.models.ode import OdeModel, is_generated
from gsadist.study.model import mentioned

_ANALYSIS = """
[analysis]
method = "sobol"
# samples = 4096   # without it, the size doubles until the indices converge
# cutoff = 0.05
"""
#: Tables whose entries fit on one line each.
_INLINE = ("parameters", "priors")


def init(source: str, out: str | os.PathLike[str] | None = None) -> Path:
    """Write the study to `out`, by default a file named after `source`. Nothing is overwritten."""
    model = Path(source)
    if source not in cases.NAMES and not model.exists():
        raise InputError(
            f"{source} is neither a model file nor a bundled study. {suggest(source, cases.NAMES)}"
        )
    target = Path(out or f"{model.name.split('.')[0]}.toml")
    if source in cases.NAMES:
        text = as_toml(cases.study(source)).lstrip() + _ANALYSIS
    elif model.suffix in (".py", ".toml"):
        raise InputError(
            f'init takes an MCSim or SBML file. For Python, write python = "{model}:f" in [model].'
        )
    elif model.is_dir():
        text = _from_posterior(model)
    else:
        text = _starter(
            OdeModel(**read_model(model, {}, None)), os.path.relpath(model, target.parent)
        )
    try:
        with open(target, "x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise InputError(f"{target} already exists. Choose another name with --out.") from None
    except OSError as error:
        raise InputError(f"Cannot write {target}: {error.strerror}.") from None
    return target


def _from_posterior(store: Path) -> str:
    from gsadist.workflow.fit import Fit

    record = Fit(store).as_study().record()
    if record["model"].pop("kind") != "equations":
        raise InputError("A store keeps no Python code. In Python, use fit.as_study(study).")
    return as_toml(record).lstrip()


def _value(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{ " + ", ".join(f"{_key(key)} = {_value(x)}" for key, x in value.items()) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_value, value)) + "]"
    return json.dumps(value, ensure_ascii=False)


def _key(key: str) -> str:
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else _value(key)


def as_toml(table: Mapping[str, Any], path: tuple[str, ...] = ()) -> str:
    """As people write studies, with one prior a line, which TOML libraries do not offer."""
    lines, sections = [], []
    for key, value in table.items():
        name = ".".join((*path, key))
        if isinstance(value, Mapping) and not (path and path[-1] in _INLINE):
            sections.append(f"\n[{name}]\n{as_toml(value, (*path, key))}")
        elif isinstance(value, list) and not path:
            sections += [f"\n[[{name}]]\n{as_toml(entry, (key,))}" for entry in value]
        else:
            lines.append(f"{_key(key)} = {_value(value)}\n")
    return "".join(lines + sections)


def _comment(label: str, names: Any) -> str:
    text = f"{label}: {', '.join(names) or 'none'}"
    return textwrap.fill(text, 98, initial_indent="# ", subsequent_indent="#   ") + "\n"


def _starter(model: OdeModel, path: str) -> str:
    values, used = model.nominal(), mentioned(model)
    free = [
        n
        for n, text in model.parameters.items()
        if n not in (*model.locked, *model.inputs) and not is_generated(n) and not names_in(text)
    ]
    compounds = [name for name in model.compounds if name not in values][:3] or model.compounds[:3]
    lines = ["# Choose the outputs, times and priors below, then: gsadist check THIS_FILE\n\n"]
    lines.append(
        f"[model]\nfile = {_value(Path(path).as_posix())}\n"
        f"# set = {{ NAME = 1.0 }}   # fixed values\n"
    )
    if model.inputs:
        lines.append(
            "\n# An input is a number, or a schedule such as "
            '"PerDose(level, period, start, duration)".\n[model.inputs]\n'
        )
        lines += [f"# {name} = {values[name]:g}\n" for name in model.inputs]
    if model.states:
        lines.append("\n" + _comment("States", model.states))
        lines.append('# [[doses]]\n# into = "STATE"\n# amount = 1\n# time = 0\n')
    lines.append(
        "\n" + _comment("Outputs", model.outputs) + f"[outputs]\ncompounds = {_value(compounds)}\n"
    )
    if model.states:
        lines.append(
            'times = [0.5, 1, 2, 4, 8, 12, 24]\n# metrics = ["auc", "cmax"]\n# transform = "log"\n'
        )
    lines.append(
        "\n# These ranges are placeholders: the model's value, give or take 10 %. "
        "Replace them with\n"
    )
    lines.append(
        "# what is known, and delete the parameters that should stay fixed.\n[parameters]\n"
    )
    for name in free:
        x = values[name]
        if name in used and x and math.isfinite(x):
            low, high = sorted(float(f"{bound:.6g}") for bound in (0.9 * x, 1.1 * x))
            prior = {"distribution": "uniform", "low": low, "high": high}
            lines.append(f"{_key(name)} = {_value(prior)}   # {x:g}\n")
        else:
            lines.append(f"# {name} is {x:g}{'' if name in used else ', and unused'}\n")
    derived = [name for name in model.parameters if name not in free and not is_generated(name)]
    return "".join(lines) + _comment("Computed from those", derived) + _ANALYSIS
