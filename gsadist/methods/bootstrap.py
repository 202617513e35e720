"""Percentile intervals from resampling blocks of base samples.

Only each block's sums are kept, so a resample is one matrix product whatever the sample size.
"""

from collections.abc import Callable

import numpy as np

from gsadist.methods.sequence import uniforms

RESAMPLES = 1000
LEVEL = 0.95
_STREAM = 1
#: Resampled values held at once for each term.
_BATCH = 400_000

Arrays = dict[str, np.ndarray]


def block_length(count: int) -> int:
    """The power of two that makes 64 to 128 blocks, or single samples below 128."""
    return 1 << max(count.bit_length() - 7, 0)


def intervals(
    estimate: Callable[[Arrays, np.ndarray], Arrays], sums: Arrays, counts: np.ndarray, seed: int
) -> Arrays:
    """Indices (factor, output) and their intervals, from sums (block, factor or 1, output)."""
    blocks = len(counts)
    picks = (uniforms(seed, _STREAM, 0, RESAMPLES, blocks) * blocks).astype(int)
    # Row 0 takes every block once, which gives the estimate itself.
    weights = np.array([np.ones(blocks), *(np.bincount(row, minlength=blocks) for row in picks)])
    totals = weights @ counts
    tail = round(RESAMPLES * (1 - LEVEL) / 2)
    widest, outputs = max(x.shape[1] for x in sums.values()), next(iter(sums.values())).shape[2]
    step = max(1, _BATCH // (RESAMPLES * widest))
    pieces: dict[str, list[np.ndarray]] = {}
    with np.errstate(all="ignore"):
        weights = np.ascontiguousarray((weights / totals[:, None]).T)
        for first in range(0, outputs, step):
            means = {
                name: _resample(x[..., first : first + step], weights) for name, x in sums.items()
            }
            for name, index in estimate(means, totals[:, None, None]).items():
                # NaN sorts last, so an index that many resamples leave undefined has no interval.
                ordered = np.ascontiguousarray(np.moveaxis(index, 0, -1)[..., 1:])
                ordered.sort()
                low, high = ordered[..., tail - 1], ordered[..., -tail]
                ends = {"": index[0], "_low": np.where(np.isnan(high), np.nan, low), "_high": high}
                for suffix, values in ends.items():
                    pieces.setdefault(name + suffix, []).append(values.copy())
    return {name: np.concatenate(parts, axis=-1) for name, parts in pieces.items()}


def _resample(sums: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """(resample, factor, output), laid out with resamples adjacent, ready to be sorted."""
    means = sums.reshape(len(sums), -1).T @ weights
    return np.moveaxis(means.reshape(*sums.shape[1:], -1), -1, 0)
