"""The studies that the benchmark times."""

import inspect
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import gsadist as gs
from gsadist.models.expressions import names_in
from gsadist.models.ode import is_generated
from gsadist.solver.system import System
from gsadist.workflow.starter import as_toml

DAY = [0.5, 1, 2, 4, 8, 12, 24]

#: The ACAT file is a template, so here is an invented drug for it.
_GUT = ("stom", "duod", "jeju", "ileon", "cecum", "colon")
_ACAT = {"BDM": 70, "MM": 300, "Peff": 0.1, "Ratio_BP": 1, "Vmax_vitro": 1e-5, "Km_vitro": 0.1}
_ACAT |= {f"PC_{organ}": 2 for organ in ("adip", "rpt", "ppt", "kid", "liver", *_GUT)}
_ACAT |= {f"f_Abs_{part}": 1 for part in _GUT} | {"Kle_kid": 5}

#: For each public model file: where its dose goes, its outputs, and fixed values.
PUBLIC: dict[str, tuple[str | None, list[str], dict[str, float]]] = {
    "pbpk_apap.model": (
        None,
        ["CPL_APAP_mcgL", "CPL_AG_mcgL", "CPL_AS_mcgL"],
        {"mgkg_flag": 0, "OralDose_APAP_mg": 1000},
    ),
    "pbpk_simple.model": ("A_G", ["C_L", "C_F", "C_VB"], {}),
    "ACAT_like.model": ("A_stom_lu", ["C_plasma", "C_liver"], _ACAT),
    "perc.v3.4.model": ("AStom", ["CVen", "CLiv", "CPlasTCA"], {"Species": 1, "Male": 1}),
    "euromix.sbml": ("QGut", ["QVen", "QFat", "QLiver"], {}),
    "icg_body_flat.xml": ("IVDOSE_icg", ["Cve_icg", "LI__icg"], {}),
}


def around(value: float, gsd: float = 1.4) -> dict[str, Any]:
    return {"distribution": "lognormal", "median": value, "gsd": gsd}


def public(path: Path) -> gs.Study:
    """Every free parameter that reaches an output varies by a tenth."""
    into, compounds, fixed = PUBLIC[path.name]
    times = gs.load_study("acetaminophen").layout.times if "apap" in path.name else DAY
    study = gs.Study(
        model={"file": str(path), "set": fixed},
        doses=[{"into": into, "amount": 100}] if into else [],
        outputs={"compounds": compounds, "times": times},
    )
    model, values = study.model, study.nominal
    free = [
        name
        for name, text in model.parameters.items()
        if values[name] and np.isfinite(values[name]) and not names_in(text)
        if name not in (*fixed, *model.locked, *model.inputs) and not is_generated(name)
    ]
    used = System(model, study.doses, study.request(free)).used_inputs()
    bounds = {n: sorted([0.9 * values[n], 1.1 * values[n]]) for n in np.array(free)[used].tolist()}
    priors = {n: {"distribution": "uniform", "low": a, "high": b} for n, (a, b) in bounds.items()}
    return study.replace(parameters=priors)


def organs(count: int, varied: int, **keys: Any) -> gs.Study:
    """2 · count + 2 states: organs with a blood side and a cell side, some of which metabolise."""
    rng = np.random.default_rng(count)
    values = {"ka": 1.0, "V": 5.0, "Km": 0.3}
    rates = {"gut": "-ka * gut", "blood": "ka * gut"}
    for i in range(count):
        drawn = np.exp(rng.uniform(-2, 2, 4)) * [300 / count, 60 / count, 2, 40 / count]
        values |= zip((f"{name}{i}" for name in ("Q", "PS", "P", "W")), drawn.tolist(), strict=True)
        flow = f"Q{i} * (blood / V - e{i} / (0.1 * W{i}))"
        uptake = f"PS{i} * (e{i} / (0.1 * W{i}) - c{i} / (P{i} * W{i}))"
        rates["blood"] += f" - {flow}"
        rates[f"e{i}"] = f"{flow} - {uptake}"
        rates[f"c{i}"] = uptake + f" - 3 * W{i} * c{i} / (Km * W{i} + c{i})" * (i % 5 == 0)
    model = {"parameters": values, "states": dict.fromkeys(rates, 0), "rates": rates}
    defaults = {"doses": [{"into": "gut", "amount": 100}], "outputs": {"times": DAY}}
    return gs.Study(
        model=model | {"outputs": {"plasma": "blood / V"}},
        parameters={name: around(values[name]) for name in list(values)[:varied]},
        **defaults | keys,
    )


def equations(folder: Path | None) -> dict[str, gs.Study]:
    year = {
        "doses": [{"into": "gut", "amount": 100, "every": 24, "count": 365}],
        "outputs": {"times": np.arange(1, 53) * 168 - 2},
    }
    midazolam = gs.load_study("midazolam")
    studies = {
        "acetaminophen": gs.load_study("acetaminophen"),
        "midazolam": midazolam.replace(outputs=midazolam.outputs.replace(metrics=())),
        "4 states": organs(1, 7),
        "300 states, 500 parameters": organs(149, 500),
        "1,000 times": organs(7, 20, outputs={"times": np.linspace(0.024, 24, 1000)}),
        "a year of daily doses": organs(7, 20, **year),
    }
    found = [folder / name for name in PUBLIC if folder and (folder / name).exists()]
    return studies | {path.name: public(path) for path in found}


def draws(study: gs.Study, count: int, seed: int = 0) -> pd.DataFrame:
    factors = study.method.factors
    rows = factors.draw(np.random.default_rng(seed).random((count, factors.width)))
    return pd.DataFrame(rows, columns=list(study.parameters))


def g_function(x: np.ndarray) -> np.ndarray:
    """Sobol's g-function of rows (run, parameter)."""
    a = np.arange(x.shape[1])
    return ((abs(4 * x - 2) + a) / (1 + a)).prod(axis=1)


def study_file(study: gs.Study, name: str) -> str:
    record = study.record()
    del record["model"]["kind"]
    Path(f"{name}.toml").write_text(as_toml(record), encoding="utf-8")
    return f"{name}.toml"


def function_file(*, vectorized: bool, samples: int = 64) -> str:
    """A study of the g-function in eight parameters."""
    call = "g_function(x)" if vectorized else "g_function(x[None])[0]"
    name, source = f"vectorized_{vectorized}", inspect.getsource(g_function)
    Path(f"{name}.py").write_text(f"import numpy as np\n{source}\ndef f(x): return {call}\n")
    keys = {
        "model": {"python": f"{name}.py:f", "vectorized": vectorized},
        "parameters": {f"x{i}": {"distribution": "uniform", "low": 0, "high": 1} for i in range(8)},
        "analysis": {"samples": samples},
    }
    Path(f"{name}.toml").write_text(as_toml(keys))
    return f"{name}.toml"
