"""Acetaminophen and its two conjugates after an oral dose.

The model of Zurlinden & Reisfeld (2016) as Hsieh et al. (2018), doi:10.3389/fphar.2018.00588,
analysed it. Units: umol, L, h, kg; outputs in ug/L. It tests methods and doses no patient.
"""

import math
from typing import Any

from gsadist.cases.data import table

MOLAR_MASS = {"APAP": 151.17, "AG": 327.28, "AS": 231.22}
#: Fat, muscle, kidney, liver, rapidly and slowly perfused tissue.
TISSUES = ("F", "M", "K", "L", "R", "S")
VOLUMES = ("F", "K", "G", "L", "M", "BLA", "BLV", "S", "R")
FLOWS = ("F", "K", "G", "LB", "M", "S", "R")


def model() -> dict[str, Any]:
    parameters: dict[str, float | str] = {"BW": 70, "dose_mg": 1000, "VRC": 0.0765, "QRC": 0.215}
    parameters |= {row["name"]: float(row["nominal"]) for row in table("acetaminophen.csv")}
    parameters |= {
        "fa": "0.37 + 0.0005 * dose_mg if dose_mg < 1000 else 0.88",
        "size": "BW ** 0.75",
        "QC": "QCC * size",
        "volume_fractions": " + ".join(f"V{organ}C" for organ in VOLUMES),
        "flow_fractions": " + ".join(f"Q{organ}C" for organ in FLOWS),
    }
    parameters |= {f"V_{organ}": f"V{organ}C * BW / volume_fractions" for organ in VOLUMES}
    parameters |= {f"Q_{organ}": f"Q{organ}C * QC / flow_fractions" for organ in FLOWS}
    parameters["Q_L"] = "Q_G + Q_LB"

    definitions = {
        "C": "L_APAP / V_L",
        "cyp": "CYP_VmaxC * size * C / (CYP_Km + C)",
        "sult": "SULT_VmaxC * size * C / (SULT_Km_apap + C + C**2 / SULT_Ki)"
        " * paps / (SULT_Km_paps + paps)",
        "ugt": "UGT_VmaxC * size * C / (UGT_Km + C + C**2 / UGT_Ki) * ga / (UGT_Km_GA + ga)",
        "export_AS": "Vmax_AS * H_AS / (Km_AS + H_AS)",
        "export_AG": "Vmax_AG * H_AG / (Km_AG + H_AG)",
    }
    rates = {
        "stomach": "-stomach / Tg",
        "gut": "stomach / Tg - gut / Tp",
        "paps": "kPAPS_syn * (1 - paps) - sult",
        "ga": "kGA_syn * (1 - ga) - ugt",
        "H_AS": "sult - export_AS",
        "H_AG": "ugt - export_AG",
    }
    into_liver = {"APAP": "gut / Tp - cyp - sult - ugt", "AG": "export_AG", "AS": "export_AS"}
    for c in MOLAR_MASS:
        definitions[f"a_{c}"] = f"arterial_{c} / V_BLA"
        definitions[f"v_{c}"] = f"venous_{c} / V_BLV"
        for o in TISSUES:
            definitions[f"out_{o}_{c}"] = f"{o}_{c} / (V_{o} * P{o}_{c})"
            rates[f"{o}_{c}"] = f"Q_{o} * (a_{c} - out_{o}_{c})"
        rates[f"K_{c}"] += f" - CLC_{c} * BW * a_{c}"
        rates[f"L_{c}"] += f" + {into_liver[c]}"
        returning = " + ".join(f"Q_{o} * out_{o}_{c}" for o in TISSUES)
        rates[f"venous_{c}"] = f"{returning} - QC * v_{c}"
        rates[f"arterial_{c}"] = f"QC * (v_{c} - a_{c})"
    return {
        "parameters": parameters,
        "states": dict.fromkeys(rates, 0) | {"paps": 1, "ga": 1},
        "definitions": definitions,
        "rates": rates,
        # One blood:plasma ratio serves all three compounds.
        "outputs": {c: f"v_{c} * {mass} / BP_APAP" for c, mass in MOLAR_MASS.items()},
        "units": dict.fromkeys(MOLAR_MASS, "ug/L") | {"t": "h"},
    }


DOSES = [{"into": "stomach", "amount": "fa * dose_mg * 1000 / 151.17"}]


def study(*, original_only: bool = False) -> dict[str, Any]:
    """All 58 parameters, or the 21 that the model's authors had calibrated."""
    priors = {
        row["name"]: {"distribution": row["prior"]}
        | {key: float(row[key]) for key in ("low", "mode", "high") if row[key]}
        | {"unit": row["unit"], "description": row["meaning"], "source": "Hsieh et al. 2018"}
        for row in table("acetaminophen.csv")
        if row["set"] == "original" or not original_only
    }
    return {
        "model": model(),
        "doses": DOSES,
        "outputs": {"times": [0.5, 1, 1.5, 2, 4, 6, 8, 12], "transform": "log", "floor": 1e-9},
        "parameters": priors,
        "calibration": {
            "level": "population",
            "residual_variance": [0.01, 0.5],
            "priors": {
                row["name"]: _population_prior(row)
                for row in table("acetaminophen_calibration.csv")
                if row["name"] in priors
            },
        },
    }


def _population_prior(row: dict[str, str]) -> dict[str, Any]:
    bounds = {key: math.exp(float(row[f"log_{key}"])) for key in ("low", "high")}
    if not row["log_mean"]:
        return {"distribution": "loguniform"} | bounds
    moments = {"meanlog": float(row["log_mean"]), "sdlog": float(row["log_sd"])}
    return {"distribution": "lognormal"} | moments | bounds
