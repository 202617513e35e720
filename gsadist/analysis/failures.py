"""Which parameters predict a failed run, and what to tell the user about failures."""

from collections.abc import Mapping
from functools import cache, partial

import numpy as np

from gsadist.errors import listing
from gsadist.methods.base import Arrays, Method, Tile
from gsadist.methods.sequence import sobol_points
from gsadist.models.batch import FAILED, Status, describe_failure

#: Above this share of base samples, leaving failures out changes the distribution too much.
MOST_DROPPED = 0.01
MOST_ROWS = 500
#: The chance of suspecting some innocent parameter.
_FALSE_ALARM = 0.03
_REFERENCE_DRAWS = 8192
_PER_CURVE = 5


def failed_rows(method: Method, tile: Tile, status: Arrays) -> list[np.ndarray]:
    """The values of one failed run of each unit: its other runs share most of them."""
    rows: dict[int, list[np.ndarray]] = {}
    for name, codes in status.items():
        codes = codes.reshape(len(codes), -1)
        troubled = np.flatnonzero((codes >= Status.OK_WHEN_REDRAWN).any(axis=1))[:MOST_ROWS]
        drawn = cache(partial(method.rows, tile))
        for unit in troubled:
            # A redrawn unit marks where its first attempt failed.
            redrawn = codes[unit] == Status.OK_WHEN_REDRAWN
            x = drawn(0 if redrawn.any() else method.attempts - 1)[name][unit]
            failed = x.reshape(-1, x.shape[-1])[redrawn if redrawn.any() else codes[unit] >= FAILED]
            spread = failed[:: -(-len(failed) // _PER_CURVE)] if method.split else failed[:1]
            rows.setdefault(unit, list(spread))
    return [row for unit in sorted(rows) for row in rows[unit]]


def suspects(method: Method, rows: list[np.ndarray], used: list[bool]) -> list[str]:
    """The parameters whose values in failed runs do not look like draws from their priors."""
    if not rows:
        return []
    from scipy.stats import ks_2samp

    factors, failed = method.factors, np.array(rows[:MOST_ROWS])
    prior = factors.draw(sobol_points(method.seed, 0, _REFERENCE_DRAWS, factors.width))
    if not (method.draws or method.split):  # The runs lie on a grid.
        count = max(64, min(_REFERENCE_DRAWS, 5_000_000 // factors.owns.size))
        prior = next(iter(method.rows(Tile(0, count)).values()))
    chances = {
        name: ks_2samp(
            failed[:, i], prior[:, i], method="asymp" if len(failed) > 20 else "exact"
        ).pvalue
        for i, name in enumerate(factors.joint.names)
        if used[i]
    }
    return sorted(
        (n for n, p in chances.items() if p < _FALSE_ALARM / len(chances)), key=chances.__getitem__
    )


def describe(statuses: Mapping[str, int], messages: Mapping[str, str], suspected: list[str]) -> str:
    """Why runs failed, and where."""
    details = {int(code): text for code, text in messages.items()}
    reasons = [
        f"in {count:,}, {describe_failure(int(code), details)}"
        for code, count in statuses.items()
        if int(code) >= FAILED
    ]
    text = f"Of the failed runs: {'; '.join(reasons)}. " if reasons else ""
    if suspected:
        return f"{text}Failure is predicted by {listing(suspected)}."
    return f"{text}No single parameter predicts failure."
