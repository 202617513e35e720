"""Priors as modellers write them, each reduced to a quantile function."""

import math
import re
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, Self, TypeVar, cast

import numpy as np
from pydantic import field_validator, model_validator

from gsadist.errors import InputError, suggest
from gsadist.schema import Record

#: The ways to give each distribution. Any may also take `low` and `high`, which truncate.
FORMS: dict[str, list[tuple[str, ...]]] = {
    "uniform": [("low", "high")],
    "loguniform": [("low", "high")],
    "triangular": [("low", "mode", "high")],
    "logtriangular": [("low", "mode", "high")],
    "normal": [("mean", "sd"), ("mean", "cv")],
    "lognormal": [
        ("median", "sdlog"), ("median", "gsd"), ("median", "cv"),
        ("mean", "cv"), ("mean", "sd"), ("meanlog", "sdlog"),
    ],
    "beta": [("alpha", "beta"), ("mean", "sd")],
    "gamma": [("shape", "scale"), ("shape", "rate"), ("mean", "sd"), ("mean", "cv")],
    "bernoulli": [("p",)],
    "discrete": [("values",), ("values", "probabilities")],
    "empirical": [("values",)],
}  # fmt: skip
_POSITIVE = ("sd", "cv", "sdlog", "median", "alpha", "beta", "shape", "scale", "rate")
#: Keys that describe a prior without changing it.
NOTES = {"unit", "source", "description"}

Value = TypeVar("Value")


def _remembered(method: Callable[["Prior"], Value]) -> Value:
    """A cached property kept outside the prior, which must still compare and pickle."""
    return cast(Value, property(lru_cache(maxsize=8192)(method)))


class Family(NamedTuple):
    """A distribution before truncation, on the log scale if the prior is log-scaled."""

    cdf: Callable[[Any], Any]
    quantile: Callable[[Any], Any]


class Prior(Record):
    """One parameter's distribution.

    >>> float(Prior(distribution="lognormal", median=5, gsd=1.4).quantile(0.5).round(9))
    5.0
    """

    distribution: str
    low: float | None = None
    high: float | None = None
    mode: float | None = None
    mean: float | None = None
    sd: float | None = None
    cv: float | None = None
    median: float | None = None
    meanlog: float | None = None
    sdlog: float | None = None
    gsd: float | None = None
    alpha: float | None = None
    beta: float | None = None
    shape: float | None = None
    scale: float | None = None
    rate: float | None = None
    p: float | None = None
    values: tuple[float, ...] | None = None
    probabilities: tuple[float, ...] | None = None
    unit: str = ""
    source: str = ""
    description: str = ""

    @field_validator("distribution")
    @classmethod
    def _known(cls, text: str) -> str:
        name = "".join(filter(str.isalpha, text.lower()))
        if name not in FORMS:
            raise InputError(f"There is no distribution {text!r}. {suggest(name, FORMS)}")
        return name

    @field_validator("cv", mode="before")
    @classmethod
    def _percent(cls, cv: Any) -> Any:
        is_percent = isinstance(cv, str) and re.fullmatch(r"\d+(\.\d+)? ?%", cv)
        return float(cv[:-1]) / 100 if is_percent else cv

    @property
    def numbers(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True, exclude=NOTES | {"distribution"})

    @property
    def is_log(self) -> bool:
        return self.distribution.startswith("log")

    @property
    def is_discrete(self) -> bool:
        return self.distribution in ("bernoulli", "discrete")

    @property
    def rarest(self) -> float:
        """The least probability of one of its values; 1 if it is continuous."""
        if not self.is_discrete:
            return 1.0
        values, cumulative = self._steps
        shares = np.bincount(np.unique(values, return_inverse=True)[1], np.diff([0, *cumulative]))
        return float(shares.min())

    def __str__(self) -> str:
        return f"{self.distribution}({', '.join(f'{k}={v}' for k, v in self.numbers.items())})"

    @model_validator(mode="after")
    def _check(self) -> Self:
        given, forms = self.numbers, FORMS[self.distribution]
        if not any(set(form) <= set(given) <= {*form, "low", "high"} for form in forms):
            ways = "; or ".join(" and ".join(form) for form in forms)
            raise InputError(
                f"A {self.distribution} prior takes {ways}. It has {', '.join(given) or 'none'}."
            )
        for key in _POSITIVE:
            if given.get(key, 1) <= 0:
                raise InputError(f"`{key}` must be above 0. To fix a value, use `set` in [model].")
        if given.get("gsd", 2) <= 1:
            raise InputError("`gsd`, the geometric standard deviation, must be above 1.")
        if not 0 < given.get("p", 0.5) < 1:
            raise InputError("`p` must lie between 0 and 1. To fix a value, use `set` in [model].")
        if self.distribution != "normal" and given.get("mean", 1) <= 0:
            raise InputError(f"A {self.distribution} prior needs a `mean` above 0.")
        self._check_bounds(given.get("low", -math.inf), given.get("high", math.inf))
        try:
            _ = self._steps if self.is_discrete else self._span
        except ArithmeticError:
            raise InputError("Its spread is too narrow or too wide to compute with.") from None
        return self

    def _check_bounds(self, low: float, high: float) -> None:
        if low == high:
            raise InputError(
                f"`low` and `high` are both {low:g}. To fix a value, remove its prior and use "
                "`set` in [model]."
            )
        if low > high:
            raise InputError(f"`low` ({low:g}) is above `high` ({high:g}). Swap them.")
        if self.mode is not None and not low <= self.mode <= high:
            raise InputError(f"`mode` ({self.mode:g}) must lie between `low` and `high`.")
        if self.is_log and (high <= 0 or (low <= 0 and self.distribution != "lognormal")):
            raise InputError(
                f"A {self.distribution} prior needs bounds above 0, in natural units, not logs."
            )
        if self.distribution == "beta" and (1 < high < math.inf or -math.inf < low < 0):
            raise InputError(
                "A beta prior lies in [0, 1], and `low` and `high` only truncate it. "
                "Scale it in the model's equations."
            )

    def quantile(self, u: Any) -> np.ndarray:
        """The values at probabilities `u`, which lie strictly between 0 and 1."""
        u = np.asarray(u, float)
        if self.is_discrete:
            values, cumulative = self._steps
            return values[np.searchsorted(cumulative[:-1], u)]
        first, last = self._span
        x = self._family.quantile(first + (last - first) * u)
        x = np.exp(x) if self.is_log else x
        return x if self.low is self.high is None else x.clip(self.low, self.high)

    def _scaled(self, x: float) -> float:
        return (math.log(x) if x > 0 else -math.inf) if self.is_log else x

    @cached_property
    def _span(self) -> tuple[float, float]:
        """The untruncated distribution's probabilities at the two bounds."""
        low = -math.inf if self.low is None else self._scaled(self.low)
        high = math.inf if self.high is None else self._scaled(self.high)
        first, last = float(self._family.cdf(low)), float(self._family.cdf(high))
        if not abs(last - first) > 1e-9 * max(first, last, 1e-250):
            raise InputError("`low` and `high` leave none of the distribution. Check the units.")
        return first, last

    @_remembered
    def _steps(self) -> tuple[np.ndarray, np.ndarray]:
        values = np.array(self.values if self.p is None else [0.0, 1.0])
        weights = np.ones(len(values)) / max(len(values), 1)
        if self.p is not None or self.probabilities is not None:
            weights = np.array(self.probabilities if self.p is None else [1 - self.p, self.p])
        if len(weights) != len(values) or (weights < 0).any() or abs(weights.sum() - 1) > 1e-3:
            raise InputError("`probabilities` needs one for each of `values`, and a sum of 1.")
        given = self.numbers
        inside = (values >= given.get("low", -np.inf)) & (values <= given.get("high", np.inf))
        values, weights = values[inside & (weights > 0)], weights[inside & (weights > 0)]
        if len(set(values)) < 2:
            raise InputError("Only one value is possible. To fix a value, use `set` in [model].")
        order = np.argsort(values, kind="stable")
        return values[order], np.cumsum(weights[order]) / weights.sum()

    @_remembered
    def _family(self) -> Family:
        given = self.numbers
        if self.distribution.endswith("uniform"):
            low, high = self._scaled(given["low"]), self._scaled(given["high"])
            return Family(lambda x: (x - low) / (high - low), lambda u: low + (high - low) * u)
        if self.distribution.endswith("triangular"):
            return _triangular(*(self._scaled(given[key]) for key in ("low", "mode", "high")))
        if self.distribution == "empirical":
            return _empirical(np.sort(given["values"]))
        if self.distribution.endswith("normal"):
            centre, spread = _log_moments(given) if self.is_log else _moments(given)
            # Probabilities near 1 are coarse, so a window in the upper tail is mirrored.
            is_upper = self.low is not None and self._scaled(self.low) > centre
            return _normal(centre, -spread if is_upper else spread)
        from scipy import special

        if self.distribution == "beta":
            a, b = _beta_shapes(given)
            return Family(
                lambda x: special.betainc(a, b, np.clip(x, 0, 1)),
                lambda u: special.betaincinv(a, b, u),
            )
        if "mean" in given:
            mean, sd = _moments(given)
            shape, scale = (mean / sd) ** 2, sd**2 / mean
        else:
            shape, scale = given["shape"], given.get("scale") or 1 / given["rate"]
        return Family(
            lambda x: special.gammainc(shape, max(x, 0) / scale),
            lambda u: scale * special.gammaincinv(shape, u),
        )


def _normal(centre: float, spread: float) -> Family:
    def quantile(u: np.ndarray) -> np.ndarray:
        # Only here, so that commands which draw nothing start sooner.
        from scipy.special import ndtri

        return centre + spread * ndtri(u)

    return Family(lambda x: math.erfc((centre - x) / spread / math.sqrt(2)) / 2, quantile)


def _triangular(low: float, mode: float, high: float) -> Family:
    width, share = high - low, (mode - low) / (high - low)

    def quantile(u: np.ndarray) -> np.ndarray:
        rising, falling = np.sqrt(u * share), np.sqrt((1 - u) * (1 - share))
        return np.where(u < share, low + width * rising, high - width * falling)

    # The bounds are the support, so the distribution function is only asked about its two ends.
    return Family(lambda x: x >= high, quantile)


def _empirical(values: np.ndarray) -> Family:
    if len(set(values)) < 2:
        raise InputError("An empirical prior needs two or more different `values`.")
    knots = (np.arange(len(values)) + 0.5) / len(values)
    return Family(
        lambda x: np.interp(x, values, knots, 0, 1), lambda u: np.interp(u, knots, values)
    )


def _moments(given: dict[str, float]) -> tuple[float, float]:
    if "cv" in given and given["mean"] == 0:
        raise InputError("A `cv` says nothing when `mean` is 0. Give `sd`.")
    return given["mean"], given.get("sd") or abs(given["mean"]) * _fraction(given["cv"])


def _fraction(cv: float) -> float:
    if cv >= 5:
        raise InputError(
            f"`cv` is a fraction, so {cv:g} would be {100 * cv:g} %. Write {cv / 100:g} for "
            f"{cv:g} %, or give so wide a spread as `sdlog` or `sd`."
        )
    return cv


def _log_moments(given: dict[str, float]) -> tuple[float, float]:
    if "sdlog" in given or "gsd" in given:
        spread = given.get("sdlog") or math.log(given["gsd"])
    else:
        cv = _fraction(given["cv"]) if "cv" in given else given["sd"] / given["mean"]
        spread = math.sqrt(math.log1p(cv**2))
    if "mean" in given:
        return math.log(given["mean"]) - spread**2 / 2, spread
    return given["meanlog"] if "meanlog" in given else math.log(given["median"]), spread


def _beta_shapes(given: dict[str, float]) -> tuple[float, float]:
    if "alpha" in given:
        return given["alpha"], given["beta"]
    mean, sd = _moments(given)
    size = mean * (1 - mean) / sd**2 - 1
    if size <= 0:
        raise InputError("A beta prior needs `mean` below 1 and sd² below mean · (1 − mean).")
    return mean * size, (1 - mean) * size
