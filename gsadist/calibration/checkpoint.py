"""A calibration's store. A round counts once the root names it, so a kill loses one at most."""

import json
import math
from dataclasses import asdict
from typing import Any

import numpy as np

from gsadist.calibration.observations import Observations
from gsadist.calibration.problem import Problem
from gsadist.calibration.sampler import State
from gsadist.errors import InputError
from gsadist.execution.location import Location, StorePath, array_digest, versions
from gsadist.priors.distributions import NOTES
from gsadist.schema import digest
from gsadist.study import Study


def identity(problem: Problem) -> dict[str, str]:
    study, joint = problem.study, problem.joint
    options = study.calibration.model_dump(
        include={"level", "residual_variance", "between_variance", "chains", "warmup"}
    )
    parts = {
        "model": [
            study.simulation["model"],
            study.simulation["doses"],
            study.defaults,
            study.solver.model_dump(),
        ],
        "data": asdict(problem.data),
        "parameters": problem.names,
        "priors": [
            [p.model_dump(exclude=NOTES, exclude_none=True) for p in joint.priors],
            joint.matrix.tolist(),
        ],
        "settings": [options, study.analysis.seed],
    }
    return {part: digest(value) for part, value in parts.items()}


class FitStore:
    def __init__(self, store: StorePath):
        self.location = Location(store)
        self.attributes = self.location.open("calibration")

    @classmethod
    def create(cls, location: Location, problem: Problem) -> "FitStore":
        data = problem.data
        columns = {
            name: (("observation",), getattr(data, name))
            for name in ("group", "compound", "time", "value", "censored")
        }
        location.begin()
        location.write_group("observed_data", columns, {})
        location.commit({
            "kind": "calibration",
            "study": json.dumps(problem.study.record()),
            "data": json.dumps(asdict(data)),
            "parameters": problem.names,
            "identity": identity(problem),
            "versions": versions(),
            "groups": ["observed_data"],
            "rounds": 0,
            "digests": {},
            "seconds": 0.0,
        })  # fmt: skip
        return cls(location.url)

    @property
    def study(self) -> Study:
        return Study.from_record(json.loads(self.attributes["study"]))

    @property
    def data(self) -> Observations:
        return Observations(**json.loads(self.attributes["data"]))

    def update(self, **changes: Any) -> None:
        self.attributes = self.location.commit(self.attributes | changes)

    def require_same(self, problem: Problem) -> None:
        if parts := [
            p for p, x in identity(problem).items() if self.attributes["identity"][p] != x
        ]:
            raise InputError(
                f"{self.location} holds another calibration, which differs in its "
                f"{' and '.join(parts)}. Choose another store."
            )

    def save(self, states: list[State], draws: State | None, seconds: float) -> None:
        """Record a round. Each part is one flat array, with its names and shapes in the root."""
        number, digests = self.attributes["rounds"], dict(self.attributes["digests"])
        stacked = {name: np.array([state[name] for state in states]) for name in states[0]}
        parts = {f"state-{number % 2}": stacked} | ({f"draws-{number}": draws} if draws else {})
        shapes = dict(self.attributes.get("shapes", {}))
        for part, arrays in parts.items():
            flat = np.concatenate([x.ravel() for x in arrays.values()])
            self.location.write_arrays("checkpoint", {part: ((part,), flat)}, {})
            shapes[part.split("-")[0]] = [[name, list(x.shape)] for name, x in arrays.items()]
            digests[part] = array_digest([flat])[:8]
        self.update(
            rounds=number + 1,
            digests=digests,
            shapes=shapes,
            seconds=self.attributes["seconds"] + seconds,
        )

    def _load(self, part: str) -> State:
        flat = self.location.read(self.location.array(f"checkpoint/{part}"))
        if array_digest([flat])[:8] != self.attributes["digests"][part]:
            raise self.location.damaged(
                f"checkpoint/{part} is missing. Calibrate into a new store."
            )
        names, shapes = zip(*self.attributes["shapes"][part.split("-")[0]], strict=True)
        pieces = np.split(flat, np.cumsum([math.prod(shape) for shape in shapes])[:-1])
        return {
            name: x.reshape(shape) for name, shape, x in zip(names, shapes, pieces, strict=True)
        }

    def states(self, teams: int) -> list[State]:
        if not self.attributes["rounds"]:
            return [{} for _ in range(teams)]
        stacked = self._load(f"state-{(self.attributes['rounds'] - 1) % 2}")
        return [{name: x[team] for name, x in stacked.items()} for team in range(teams)]

    def draws(self) -> list[State]:
        """Each round's, after warm-up."""
        parts = (f"draws-{number}" for number in range(self.attributes["rounds"]))
        return [self._load(part) for part in parts if part in self.attributes["digests"]]

    def publish(self, groups: dict[str, tuple[Any, Any]], **changes: Any) -> None:
        """Replace groups of results. They are unlisted meanwhile, so no reader sees half of one."""
        kept = [name for name in self.attributes["groups"] if name not in groups]
        self.update(groups=kept)
        for name, (variables, coords) in groups.items():
            self.location.write_group(name, variables, coords)
        self.update(groups=[*kept, *groups], **changes)
