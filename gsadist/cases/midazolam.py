"""A whole-body, flow-limited model of an intravenous bolus of midazolam.

After Melillo & Darwich (2021), doi:10.1007/s10928-021-09764-x, with the constants of their
program. Units: mg, L, h, kg. It tests methods and doses no patient.

For another drug that the liver clears, change `DRUG` and `REACTIONS`. The organs are the rows of
`data/midazolam_organs.csv`: mass as % of body mass and flow as % of cardiac output (Willmann et
al. 2007), % of all blood (ICRP 89), density (Brown et al. 1997), and volume fractions (Poulin &
Theil 2001, 2002; Rodgers et al. 2004, 2005; Open Systems Pharmacology Suite 7.1).
"""

from typing import Any

from gsadist.cases.data import table

DRUG = {"dose_mg": 5, "MW": 325.77, "logP": 3.13, "blood_plasma": 0.66, "fu_p": 0.0303}
#: Enzyme, pmol/min per pmol of enzyme, and Km in umol/L (Galetin et al. 2004).
REACTIONS = [
    ("CYP3A4", 1.96, 2.69), ("CYP3A4", 2.52, 29), ("CYP3A5", 6.7, 10.7), ("CYP3A5", 0.52, 12.1)
]  # fmt: skip
PLASMA = {"water": "0.945", "neutral_lipid": "0.0035", "phospholipid": "0.00225"}


def _by_sex(female: object, male: object) -> str:
    return f"({male} if sex else {female})"


def _affinity(organ: dict[str, str], unbound: str) -> str:
    """Berezhkovskiy (2004): an organ's partition coefficient is this over plasma's."""
    water, lipid, phospholipid = (organ[key] for key in PLASMA)
    return f"(D * ({lipid} + 0.3 * {phospholipid}) + 0.7 * {phospholipid} + {water} / {unbound})"


def model() -> dict[str, Any]:
    organs = {row["organ"]: row for row in table("midazolam_organs.csv")}
    parameters: dict[str, Any] = {
        **{"sex": 0, "height_z": 0, "BMI": 21.7, "MPPGL": 38.4, "CYP3A4": 127, "CYP3A5": 86},
        **DRUG,
        "mean_height": _by_sex(163.3, 176.7),
        "height": f"mean_height + {_by_sex(5.85, 6.15)} * height_z",
        "weight": "BMI * (height / 100)**2",
        "cardiac_output": f"{_by_sex(360, 420)} * (height / mean_height)**0.75",
        "blood": f"{_by_sex('4.1 / 60', '5.6 / 73')} * weight",
        "D": "10**(1.115 * logP - 1.35)",
        "fu_t": "2 * fu_p / (1 + fu_p)",
    }
    definitions = {"c_arterial": "arterial / (blood / 4)", "c_venous": "venous / (3 * blood / 4)"}
    for name, organ in organs.items():
        mass, held, flow = (
            _by_sex(organ[f"{key}_female"], organ[f"{key}_male"])
            for key in ("mass", "blood", "flow")
        )
        parameters[f"M_{name}"] = f"({mass} * weight - {held} * blood) / 100"
        parameters[f"V_{name}"] = f"M_{name} / {organ['density']}"
        parameters[f"Q_{name}"] = f"{flow} * cardiac_output / 100"
        parameters[f"K_{name}"] = f"{_affinity(organ, 'fu_t')} / {_affinity(PLASMA, 'fu_p')}"

    # Each organ passes on its own supply and all that drains into it.
    rates = dict.fromkeys([*organs, "arterial", "venous"], "")
    for name, organ in organs.items():
        feeders = [other for other, row in organs.items() if row["drains_to"] == name]
        source = "venous" if organ["drains_to"] == "arterial" else "arterial"
        flow = " + ".join(f"Q_{other}" for other in (name, *feeders))
        definitions[f"into_{name}"] = f"Q_{name} * c_{source}"
        definitions[f"from_{name}"] = f"({flow}) * blood_plasma * {name} / (K_{name} * V_{name})"
        rates[name] += f" + into_{name} - from_{name}"
        rates[source] += f" - into_{name}"
        rates[organ["drains_to"]] += f" + from_{name}"

    definitions["unbound"] = "fu_t * liver / V_liver"
    for i, (enzyme, turnover, km) in enumerate(REACTIONS, 1):
        # From pmol/min per pmol of enzyme to mg/h for the whole liver.
        parameters[f"Vmax_{i}"] = f"{turnover} * {enzyme} * MPPGL * 1000 * M_liver * 60 * MW * 1e-9"
        parameters[f"Km_{i}"] = f"{km} * MW / 1000"
        rates["liver"] += f" - Vmax_{i} * unbound / (Km_{i} + unbound)"
    return {
        "parameters": parameters,
        "states": dict.fromkeys(rates, 0),
        "definitions": definitions,
        "rates": {name: text.removeprefix(" + ").strip() for name, text in rates.items()},
        "outputs": {"plasma": "c_venous / blood_plasma"},
        "units": {"plasma": "mg/L", "t": "h"},
    }


def study() -> dict[str, Any]:
    def enzyme(mean: float, cv: float) -> dict[str, Any]:
        notes = {"unit": "pmol/mg protein", "source": "Cubitt et al. 2011"}
        return {"distribution": "lognormal", "mean": mean, "cv": cv} | notes

    return {
        "model": model(),
        "doses": [{"into": "venous", "amount": "dose_mg"}],
        "outputs": {
            "times": [0.05, 0.25, 1, 2, 4, 8, 24],
            "metrics": [{"metric": "auc", "end": 168}],
        },
        "parameters": {
            "sex": {"distribution": "bernoulli", "p": 0.5, "description": "0 female, 1 male"},
            "height_z": {"distribution": "normal", "mean": 0, "sd": 1},
            "BMI": {"distribution": "uniform", "low": 18.5, "high": 24.9, "unit": "kg/m2"},
            "MPPGL": {
                **{"distribution": "lognormal", "mean": 39.79066, "cv": 0.269},
                **{"unit": "mg protein/g liver", "source": "Simcyp v16"},
            },
            "CYP3A4": enzyme(137, 0.41),
            "CYP3A5": enzyme(103, 0.65),
        },
        "correlations": [{"between": ["CYP3A4", "CYP3A5"], "rho": 0.5228}],
    }
