"""Random and quasi-random numbers by position, so that any worker can make any rows.

Only Philox's raw stream is used, which NumPy promises never to change.
"""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np

_BITS = 52
#: Points are numbered below 2 ** this.
_DEPTH = 32


def _raw(seed: int, stream: int, start: int, count: int) -> np.ndarray:
    """Random 52-bit integers at positions `start` onwards."""
    generator = np.random.Philox(key=np.array([seed, stream], np.uint64), counter=start // 4)
    return generator.random_raw(count + start % 4)[start % 4 :] >> np.uint64(64 - _BITS)


def _unit(integers: np.ndarray) -> np.ndarray:
    """Strictly between 0 and 1, so that no quantile is infinite."""
    return (integers.view(np.int64) + 0.5) * 2.0**-_BITS


def uniforms(seed: int, stream: int, start: int, stop: int, width: int) -> np.ndarray:
    """Rows `start:stop` of an endless table of independent uniforms. `stream` is 1 or more."""
    return _unit(_raw(seed, stream, start * width, (stop - start) * width)).reshape(-1, width)


@cache
def directions(width: int) -> np.ndarray:
    """Joe & Kuo's (2008) direction numbers, (bit, dimension), from SciPy's copy of their table."""
    # Importing scipy.stats for them would take longer than a small study.
    scipy = find_spec("scipy")
    assert scipy is not None and scipy.origin is not None
    with np.load(Path(scipy.origin).parent / "stats" / "_sobol_direction_numbers.npz") as table:
        polynomials, initial = table["poly"][:width].tolist(), table["vinit"][:width].tolist()
    columns = [[1] * _DEPTH]
    for polynomial, start in zip(polynomials[1:], initial[1:], strict=True):
        degree = polynomial.bit_length() - 1
        m = start[:degree]
        for j in range(degree, _DEPTH):
            m.append(m[j - degree])
            for back in range(1, degree + 1):
                m[j] ^= (polynomial >> (degree - back) & 1) * m[j - back] << back
        columns.append(m)
    return (
        np.array(columns, np.uint64).T
        << np.arange(_BITS - 1, 0, -1, dtype=np.uint64)[:_DEPTH, None]
    )


@cache
def _scrambled(seed: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Matoušek's linear scramble of the directions, and a digital shift."""
    random = _raw(seed, 0, 0, width * (_DEPTH + 1)).reshape(width, -1).T
    plain, scrambled = directions(width), np.zeros((_DEPTH, width), np.uint64)
    for digit in range(_DEPTH):
        bit = np.uint64(1 << (_BITS - 1 - digit))
        scrambled ^= np.where(
            plain & bit, bit | (random[digit] & (bit - np.uint64(1))), np.uint64(0)
        )
    return scrambled, random[_DEPTH].copy()


def sobol_points(seed: int, start: int, stop: int, width: int) -> np.ndarray:
    """Points `start:stop` of a scrambled Sobol' sequence, in time proportional to their number."""
    v, shift = _scrambled(seed, width)
    gray = start ^ (start >> 1)
    points = np.empty((stop - start, width), np.uint64)
    points[0] = shift ^ np.bitwise_xor.reduce(v[[b for b in range(_DEPTH) if gray >> b & 1]])
    index = np.arange(start + 1, stop)
    points[1:] = v[np.bitwise_count(index ^ (index - 1)) - 1]
    return _unit(np.bitwise_xor.accumulate(points, out=points))
