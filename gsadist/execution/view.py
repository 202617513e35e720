"""How stored outputs are read: their transform, floor and ratios between scenarios."""

from dataclasses import replace

import numpy as np

from gsadist.errors import InputError
from gsadist.study import Study
from gsadist.study.outputs import DURATIONS

#: The default floor, as a share of a compound's nominal peak.
FLOOR_SHARE = 1e-9
#: A value this far below 0, as a share of that peak, is no solver error.
_NEGATIVE_SHARE = 1e-6


class View:
    """`nominal` holds the outputs at nominal values, as (scenario, compound, column)."""

    def __init__(self, study: Study, nominal: np.ndarray):
        stored, outputs = study.layout, study.outputs
        self.stored, self.ratios = stored, list(study.ratios.values())
        self.layout = replace(stored, scenarios=(*stored.scenarios, *study.ratios))
        self.is_log = outputs.transform == "log"
        amounts = np.ones(stored.shape[2], bool)
        amounts[len(stored.times) :][: len(stored.metrics)] = [
            window.metric not in DURATIONS for window in study.windows.values()
        ]
        #: Per column: whether the logarithm is taken.
        self.logged = amounts & self.is_log
        sizes = abs(nominal[..., : len(stored.times)] if stored.times else nominal[..., amounts])
        #: Per compound.
        self.peaks = np.nan_to_num(sizes, nan=0).max(axis=(0, 2), initial=0)
        self.floors = np.full(len(self.peaks), outputs.floor or 0.0)
        if self.logged.any() and outputs.floor is None:
            self.floors = FLOOR_SHARE * self.peaks
            if not self.floors.all():
                raise InputError(
                    f"{stored.compounds[self.floors.argmin()]} has no peak above 0 at nominal "
                    "values, so its logarithm has no default floor. Give `floor` in [outputs]."
                )

    def apply(self, values: np.ndarray, columns: slice = slice(None)) -> np.ndarray:
        """A new array of (..., scenario or ratio, compound, column), from those `columns`."""
        logged = self.logged[columns]
        if logged.any():
            result = np.maximum(values, np.repeat(self.floors[:, None], len(logged), axis=1))
            np.log(result, out=result)
            result[..., ~logged] = values[..., ~logged]
        else:
            result = values.copy()
        if not self.ratios:
            return result
        above, below = (result[..., list(side), :, :] for side in zip(*self.ratios, strict=True))
        with np.errstate(all="ignore"):
            return np.concatenate([result, np.where(logged, above - below, above / below)], axis=-3)

    def refuse_negative(self, lowest: np.ndarray) -> None:
        """`lowest` is each stored output's smallest value."""
        allowed = -(self.floors + _NEGATIVE_SHARE * self.peaks)[:, None]
        if (negative := (lowest < allowed) & self.logged).any():
            output = int(np.where(negative, lowest, 0).argmin())
            raise InputError(
                f"{self.stored.describe(output)} falls to {lowest.flat[output]:.3g}, which has no "
                'logarithm. Use transform = "none", or correct the model or its priors.'
            )
