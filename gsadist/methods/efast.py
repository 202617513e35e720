"""The extended Fourier amplitude sensitivity test (Saltelli, Tarantola & Chan 1999).

Each factor has its own curve of n runs, on which it oscillates fast and the others slowly. A unit
is one replicate of all the curves with new phases.
"""

from typing import Any

import numpy as np

from gsadist.errors import InputError, listing
from gsadist.methods.base import Arrays, Method, Terms, Tile, doubling
from gsadist.methods.bootstrap import LEVEL
from gsadist.methods.options import Analysis
from gsadist.methods.sequence import uniforms
from gsadist.priors.factors import Factors

HARMONICS = 4
DEFAULT_REPLICATES = 5
_SHORTEST_DEFAULT = 2049
_LONGEST = 2**22
_STREAM = 16


class Efast(Method):
    design = "efast"
    axis, split, attempts = "replicate", "parameter", 4
    options = ("dummy",)
    runs = {"curve": ("sample", "parameter")}

    def __init__(self, factors: Factors, analysis: Analysis):
        super().__init__(factors, analysis)
        if groups := [factor.label for factor in factors.list if len(factor.columns) > 1]:
            raise InputError(
                f'eFAST cannot vary {listing(groups)} as one factor. Use method = "sobol".'
            )
        self.k = len(factors.list)
        needed = 4 * HARMONICS**2 * max(self.k - 1, 1) + 1
        self.n = analysis.samples or max(needed, _SHORTEST_DEFAULT)
        if self.n < (4 * HARMONICS**2 + 1 if analysis.allow_aliasing else needed):
            raise InputError(
                f"eFAST needs at least {needed} samples for {self.k} factors, or they share "
                f"frequencies and the indices are biased; {self.n} were asked for. Raise "
                "`samples`, or accept the bias with allow_aliasing = true (from 65 samples)."
            )
        if self.n > _LONGEST:
            raise InputError(f"An eFAST curve has at most {_LONGEST} samples. Add `replicates`.")
        self.fast = (self.n - 1) // (2 * HARMONICS)
        self.labels["sample"] = self.n
        if analysis.dummy:
            # The model does not see the dummy, so it needs a curve of its own and no more.
            self.runs = self.runs | {"dummy": ("sample",)}
            self.extras = {"dummy_total": None}

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"samples": self.n}

    @property
    def grows(self) -> bool:
        return self.analysis.samples is None and self.analysis.replicates is None

    def schedule(self) -> list[int]:
        if not self.grows:
            return [self.analysis.replicates or DEFAULT_REPLICATES]
        most = max(self.analysis.max_samples // self.n, DEFAULT_REPLICATES)
        return doubling(DEFAULT_REPLICATES, most)

    def block_length(self, count: int) -> int:
        return 1

    def _curve(self, replicate: int, focus: int, attempt: int) -> np.ndarray:
        """Values (sample, parameter). A `focus` of k is the dummy."""
        others, slowest = self.k - (focus < self.k), self.fast // (2 * HARMONICS)
        spread = np.linspace(1, slowest, others).astype(int)
        frequencies = spread if slowest >= others else np.arange(others) % slowest + 1
        if focus < self.k:
            frequencies = np.insert(frequencies, focus, self.fast)
        curve = replicate * (self.k + 1) + focus
        phases = uniforms(self.seed, _STREAM + attempt, curve, curve + 1, self.k)[0]
        # 1/2 + arcsin(sin x)/π is a triangle wave. Rows are columns here, so each is contiguous.
        turns = np.outer(frequencies, np.arange(self.n) / self.n) + phases[:, None]
        u = np.clip(2 * abs(turns - np.rint(turns)), 2.0**-53, 1 - 2.0**-53)
        return self.factors.draw(u[np.argsort(self.factors.owns.argmax(axis=1))].T)

    def rows(self, tile: Tile, attempt: int = 0) -> Arrays:
        assert tile.part is not None
        replicates = range(tile.start, tile.stop)
        rows = {
            "curve": np.array([self._curve(i, tile.part, attempt)[:, None] for i in replicates])
        }
        if "dummy" in self.runs and tile.part == 0:
            rows["dummy"] = np.array([self._curve(i, self.k, attempt) for i in replicates])
        return rows

    def _shares(self, curves: np.ndarray) -> Arrays:
        """Each as (replicate, 1, output)."""
        curves = np.ascontiguousarray(
            np.moveaxis(curves.reshape(len(curves), self.n, 1, -1), 1, -1)
        )
        spectrum = np.fft.rfft(curves - curves[..., :1])[..., 1 : (self.n + 1) // 2]
        power = spectrum.real**2 + spectrum.imag**2
        main = power[..., self.fast * np.arange(1, HARMONICS + 1) - 1].sum(axis=-1)
        others, whole = power[..., : self.fast // 2].sum(axis=-1), power.sum(axis=-1)
        return {"main": main / whole, "total": 1 - others / whole}

    def terms(self, y: Arrays, tile: Tile) -> Terms:
        here = (np.arange(self.k) == tile.part)[None, :, None]
        with np.errstate(all="ignore"):
            # An output that is flat along a curve owes nothing there to the factor in focus.
            for name, share in self._shares(y["curve"]).items():
                yield name, here * np.nan_to_num(share)
            if "dummy" in y:
                yield "dummy_total", np.nan_to_num(self._shares(y["dummy"])["total"])

    def estimate(self, mean: Arrays, count: np.ndarray) -> Arrays:
        return mean

    def summarise(self, sums: Arrays, counts: np.ndarray) -> Arrays:
        """Student's intervals over replicates, widened by the bias that the dummy shows."""
        from scipy.special import stdtrit

        indices: Arrays = {}
        for name, replicates in sums.items():
            x = replicates[counts > 0]
            half = np.nan
            if len(x) > 1:
                half = stdtrit(len(x) - 1, (1 + LEVEL) / 2) * x.std(axis=0, ddof=1) / len(x) ** 0.5
            mean = x.mean(axis=0)
            indices |= {name: mean, f"{name}_low": mean - half, f"{name}_high": mean + half}
        for name in self.reported:
            below, above = self.widening(name, indices)
            indices[f"{name}_low"] = indices[f"{name}_low"] - below
            indices[f"{name}_high"] = indices[f"{name}_high"] + above
        return indices

    def widening(self, name: str, indices: Arrays) -> tuple[Any, Any]:
        if "dummy_total" not in indices:
            return 0, 0
        floor = indices["dummy_total"]
        below = np.fmax(floor, indices["dummy_total_high"]) if name == "total" else floor
        # Power beyond the last harmonic is missed in proportion to the effect.
        return below, floor * np.sqrt(indices["total"].clip(0))
