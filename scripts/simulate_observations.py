"""Writes the bundled observations `acetaminophen-simulated`. No patient gave them.

Four groups vary by 15 % around the nominal values, and each value has a lognormal error of 15 %.
"""

from pathlib import Path

import numpy as np
import pandas as pd

import gsadist as gs

VARIED = ["Tg", "SULT_VmaxC", "UGT_VmaxC", "CLC_APAP", "CLC_AG", "CLC_AS"]
DOSES = [325, 650, 1000, 1500]
OUT = Path(__file__).parent.parent / "gsadist/cases/data/acetaminophen-simulated.csv"


def main() -> None:
    study, rng = gs.load_study("acetaminophen-21"), np.random.default_rng(2018)
    groups = pd.DataFrame({n: study.nominal[n] * rng.lognormal(0, 0.15, 4) for n in VARIED})
    table = gs.simulate(study, groups.assign(dose_mg=DOSES)).to_series().reset_index()
    table["value"] *= rng.lognormal(0, 0.15, len(table))
    table["dose_mg"] = np.array(DOSES)[table.pop("sample")]
    table.insert(0, "group", table.dose_mg.map("simulated {} mg".format))
    table.to_csv(OUT, index=False, float_format="%.5g")


if __name__ == "__main__":
    main()
