"""Repeats the five calibrations of Hsieh et al. (2018), given the clinical data that they used.

The stores stay in FOLDER, so the script resumes if it is run again.
"""

import argparse
import logging
from pathlib import Path

from hsieh_screening import INFLUENTIAL, TWENTY
from markdown_table import show

import gsadist as gs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="columns group, compound, time, value and dose_mg")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--max-seconds", type=float, help="for each calibration")
    given = parser.parse_args()
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("gsadist").setLevel(logging.INFO)

    study = gs.load_study("acetaminophen")
    sets = {
        "original 21": set(gs.load_study("acetaminophen-21").parameters),
        "their influential 11": INFLUENTIAL["original"],
        "influential 10 of 58": INFLUENTIAL["full"],
        "influential 20 of 58": TWENTY,
        "all 58": set(study.parameters),
    }
    fits = {
        label: gs.calibrate(
            study,
            given.data,
            given.folder / f"{len(names)}.zarr",
            parameters=[name for name in study.parameters if name in names],
            max_seconds=given.max_seconds,
        )
        for label, names in sets.items()
    }
    table = gs.compare_fits(fits).drop(columns="parameters")
    table["rhat"] = table.rhat.map("{:.3f}".format)
    show(table.T.reset_index(names="").to_dict("records"))


if __name__ == "__main__":
    main()
