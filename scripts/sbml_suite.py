"""Runs the SBML Test Suite's semantic cases, and counts passes, refusals and wrong answers.

python scripts/sbml_suite.py PATH/TO/cases/semantic [CASE ...]
"""

import logging
import re
import sys
from collections import Counter
from pathlib import Path

import libsbml
import numpy as np
import pandas as pd

import gsadist as gs
from gsadist.errors import UnsupportedError
from gsadist.models.expressions import KEYWORDS

#: Tags that put a case outside the core that gsadist aims to pass.
BEYOND_CORE = re.compile(r"Event|Delay|AlgebraicRule|FastReaction|\w:\w")


def names(settings: dict[str, str], key: str) -> list[str]:
    return [name.strip() for name in settings.get(key, "").split(",") if name.strip()]


def outcome(folder: Path) -> str:
    lines = (folder / f"{folder.name}-settings.txt").read_text().splitlines()
    settings = dict(map(str.strip, line.split(":", 1)) for line in lines if ":" in line)
    file = max(folder.glob(f"{folder.name}-sbml-l?v?.xml"))
    document = libsbml.readSBMLFromFile(str(file))
    species = {item.getId() for item in document.getModel().species}
    compounds = []
    for name in names(settings, "variables"):
        suffix = next(
            (f"_{k}" for k in ("amount", "concentration") if name in names(settings, k)), ""
        )
        is_species = name in species or "__" in name
        compounds.append([name + suffix * is_species, name + "_" * (name in (*KEYWORDS, "t"))])
    try:
        model = gs.Study(model={"file": file, "outputs": {"one_": 1}}, outputs={"times": [0]}).model
        chosen = [next(x for x in options if x in model.reportable()) for options in compounds]
        expected = pd.read_csv(folder / f"{folder.name}-results.csv").to_numpy(float)
        start, steps = float(settings["start"]), int(settings["steps"])
        times = start + np.arange(steps + 1) * float(settings["duration"]) / steps
        study = gs.Study(model=model, outputs={"compounds": chosen, "times": times})
        actual = gs.simulate(study, rtol=1e-9)[0].sel(compound=chosen).to_numpy().T
    except UnsupportedError as error:
        return "refused: " + re.sub(r".*does not support |\(.*|\.( .*|$)", "", str(error)).strip()
    except gs.InputError as error:
        return f"error: {error}"
    tolerances = float(settings["relative"]), float(settings["absolute"])
    if np.allclose(actual, expected[:, 1:], *tolerances, equal_nan=True):
        return "passed"
    if np.isnan(actual).all():
        return "error: the run failed"
    return "WRONG"


def main(root: Path, cases: list[str]) -> int:
    logging.getLogger("gsadist").setLevel(logging.ERROR)
    counts, core = Counter[str](), Counter[bool]()
    for folder in [root / case for case in cases] or sorted(root.glob("[0-9]" * 5)):
        result = outcome(folder)
        if result.startswith(("error", "WRONG")):
            print(folder.name, result, flush=True)
        counts[result.split(":")[0] if result.startswith("error") else result] += 1
        description = (folder / f"{folder.name}-model.m").read_text(errors="replace")
        if not BEYOND_CORE.search(
            " ".join(re.findall(r"(?:component|test)Tags:(.*)", description))
        ):
            core[result == "passed"] += 1
    for result, count in counts.most_common():
        print(f"{count:5} {result}")
    print(f"Core cases passed: {core[True]} of {core.total()}")
    return int(counts["WRONG"] + counts["error"] > 0)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
