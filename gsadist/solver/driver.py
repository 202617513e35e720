"""Runs any model's kernels over a batch, refilling each lane as soon as its run ends.

A lane has its own time, step and next stop, so no result depends on its neighbours.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core.cgutils import unpack_tuple
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

from gsadist.models.batch import Status
from gsadist.solver.emit import LANES
from gsadist.solver.slots import (
    ACCEPTED,
    ACTIVE,
    ATTEMPTS,
    BEYOND,
    EARLIEST,
    FIRST_STEP,
    FOLLOWED,
    H_TAKEN,
    JUMP,
    LATEST,
    MAX_ATTEMPTS,
    NEXT,
    OBSERVE,
    RTOL,
    SEGMENT,
    START,
    STEP,
    STOP,
    T_BEFORE,
    H,
    T,
)
from gsadist.solver.system import RESOLUTION

#: Events that may set each other off at one instant.
MAX_CASCADE = 100
#: A run's first step, as a share of its span.
_FIRST_SHARE = 1e-5
#: Peaks closer than this many relative tolerances are equally high.
_TIE = 3
_PENDING, _OK = int(Status.PENDING), int(Status.OK)
_STEP_LIMIT, _TOO_SMALL = int(Status.STEP_LIMIT), int(Status.STEP_TOO_SMALL)
_INVALID_DOSE = int(Status.INVALID_DOSE)

#: The statistics kept for each track, in order.
STATISTICS = ("auc", "cmax", "tmax", "cmin", "trough", "time_above")
AUC, CMAX, TMAX, CMIN, TROUGH, ABOVE = range(6)
#: A `Track` with the slot of its area, and whether its statistics need a look inside each step.
TRACK = np.dtype([("compound", int), ("start", float), ("end", float), ("threshold", float),
                  ("area", int), ("is_sampled", bool)])  # fmt: skip
#: Each step is sampled at these fractions, which fix the solver's quartic interpolant.
FRACTIONS = np.linspace(0, 1, 5)
_TO_POWERS = np.linalg.inv(np.vander(FRACTIONS, increasing=True))

_jit: Any = njit(cache=True, nogil=True, error_model="numpy")
_inline: Any = njit(inline="always")
_intrinsic: Any = intrinsic
_lowest_bit: Any = trailing_zeros


class Job(NamedTuple):
    """What the driver knows of a model. The integers are slots of the work array."""

    kernels: np.ndarray
    inputs: int
    states: int
    times: np.ndarray
    start: float
    end: float
    resolution: float
    longest_step: float
    #: Of dtype `TRACK`.
    tracks: np.ndarray


@_intrinsic
def _call(context: Any, address: Any, arguments: Any) -> Any:
    """Call a kernel with a tuple of addresses and counts."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words = unpack_tuple(builder, args[1])
        kind = ir.FunctionType(ir.IntType(64), [word.type for word in words])
        return builder.call(builder.inttoptr(args[0], kind.as_pointer()), words)

    return types.int64(address, arguments), generate


@_inline
def _is_due(time: float, now: float) -> bool:
    """Whether `time` has come, give or take rounding."""
    return time <= now + RESOLUTION * abs(now)


@_inline
def _quartic(c: Any, x: float) -> float:
    return c[0] + x * (c[1] + x * (c[2] + x * (c[3] + x * c[4])))


@_inline
def _slope(c: Any, x: float) -> float:
    return c[1] + x * (2 * c[2] + x * (3 * c[3] + x * 4 * c[4]))


@_inline
def _power(row: int, v: Any) -> float:
    w = _TO_POWERS[row]
    return w[1] * (v[1] - v[0]) + w[2] * (v[2] - v[0]) + w[3] * (v[3] - v[0]) + w[4] * (v[4] - v[0])


@_jit
def follow(
    v: Any, t: float, h: float, at_stop: bool, rtol: float, threshold: float, kept: Any, at: int
) -> None:
    """Update the statistics from `kept[at]` on with one step, given its values at `FRACTIONS`.

    Of peaks that only solver error tells apart, Tmax is the last, as accumulation would have it.
    """
    c = (v[0], _power(1, v), _power(2, v), _power(3, v), _power(4, v))
    x0, y0, tie = 0.0, v[0], _TIE * rtol
    for point in range(9):
        # Odd points are the turning point, if any, between two samples.
        x, y = (point + 1) // 2 * 0.25, v[(point + 1) // 2]
        may_peak = at_stop if point == 8 else point == 0 and y - kept[at + TROUGH] > tie * abs(y)
        if point % 2:
            low, high, rising = x0, x, _slope(c, x0) > 0
            if rising == (_slope(c, x) > 0):
                continue
            for _ in range(30):
                x = (low + high) / 2
                low, high = (x, high) if (_slope(c, x) > 0) == rising else (low, x)
            y, may_peak = _quartic(c, x), rising
        if y > kept[at + CMAX] or (may_peak and y + tie * abs(y) >= kept[at + CMAX]):
            kept[at + CMAX], kept[at + TMAX] = max(y, kept[at + CMAX]), t + x * h
        kept[at + CMIN] = min(y, kept[at + CMIN])
        if (y0 > threshold) != (y > threshold):
            low, high = x0, x
            for _ in range(30):
                mid = (low + high) / 2
                same = (_quartic(c, mid) > threshold) == (y0 > threshold)
                low, high = (mid, high) if same else (low, mid)
            kept[at + ABOVE] += h * (low - x0 if y0 > threshold else x - low)
        elif y > threshold:
            kept[at + ABOVE] += h * (x - x0)
        x0, y0 = x, y
    kept[at + TROUGH] = v[4]


@_jit
def integrate(
    job: Job,
    work: np.ndarray,
    rows: np.ndarray,
    values: np.ndarray,
    statistics: np.ndarray,
    status: np.ndarray,
    peaks: np.ndarray,
) -> int:
    """Fill `values` (row, compound, time), `statistics` (flat) and `status`; return the steps.

    `peaks`, unless empty, receives each state's largest magnitude.
    """
    kernels, times, tracks, tiny = job.kernels, job.times, job.tracks, job.resolution
    count, compounds, last = values.shape
    sampled = tracks["is_sampled"].any()
    instants, samples = np.zeros(len(FRACTIONS)), np.zeros((compounds, len(FRACTIONS)))
    memory, times_at, values_at = work.ctypes.data, times.ctypes.data, values.ctypes.data
    # Each lane's row, and its next output time.
    lane_rows, lane_times = np.full(LANES, -1), np.zeros(LANES, np.int64)
    work[FOLLOWED] = sampled or len(peaks) > 0

    def call(kernel: int, lane: int) -> int:
        return _call(kernels[kernel], (np.int64(memory) + 8 * lane,))

    def observe(lane: int, when: Any, out: Any, count: int, stride: int) -> None:
        _call(kernels[OBSERVE], (np.int64(memory) + 8 * lane, when, out, count, stride))

    def report(lane: int, row: int, first: int, stop: int) -> int:
        if stop > first:
            out = np.int64(values_at) + 8 * (row * compounds * last + first)
            observe(lane, np.int64(times_at) + 8 * first, out, stop - first, last)
        return stop

    def begin_run(lane: int, row: int) -> None:
        for i in range(rows.shape[1]):
            work[job.inputs + i, lane] = rows[row, i]
        work[T, lane] = job.start
        work[H, lane] = work[FIRST_STEP, lane] = _FIRST_SHARE * (job.end - job.start)
        if not call(START, lane):
            status[row] = _INVALID_DOSE

    def begin_segment(lane: int, row: int) -> None:
        cascade = 0
        while cascade < MAX_CASCADE and call(JUMP, lane):
            cascade += 1
        if cascade == MAX_CASCADE:
            status[row] = max(status[row], _STEP_LIMIT)
        call(SEGMENT, lane)
        work[H, lane] = min(work[H, lane], 2 * work[FIRST_STEP, lane])
        work[ACCEPTED, lane], work[FIRST_STEP, lane] = 1, 0

    def follow_step(lane: int, row: int, at_stop: bool) -> None:
        t, h = work[T_BEFORE, lane], work[H_TAKEN, lane]
        for point, fraction in enumerate(FRACTIONS):
            instants[point] = t + fraction * h
        instants[-1] = work[T, lane]
        # Just inside the step, so that a switch at either end is not seen.
        work[EARLIEST, lane], work[LATEST, lane] = t + 2 * tiny, t + h - 2 * tiny
        observe(lane, instants.ctypes.data, samples.ctypes.data, len(instants), len(instants))
        work[EARLIEST, lane], work[LATEST, lane] = -np.inf, np.inf
        closes = at_stop or t + h + tiny >= job.end
        for i, track in enumerate(tracks):
            if track.is_sampled and track.start <= t + h / 2 < track.end:
                c, at = track.compound, (row * len(tracks) + i) * len(STATISTICS)
                v = samples[c, 0], samples[c, 1], samples[c, 2], samples[c, 3], samples[c, 4]
                follow(v, t, h, closes, work[RTOL, lane], track.threshold, statistics, at)

    def end_run(lane: int, row: int) -> None:
        status[row] = max(status[row], _OK)
        for i, track in enumerate(tracks):
            statistics[(row * len(tracks) + i) * len(STATISTICS) + AUC] = work[track.area, lane]

    taken = finished = steps = 0
    waiting = (1 << LANES) - 1
    while finished < count:
        while not waiting:
            waiting = call(STEP, 0)
            steps += taken - finished
        lane = _lowest_bit(waiting)
        waiting &= waiting - 1
        row, due, t, at_stop = lane_rows[lane], lane_times[lane], work[T, lane], False

        if row >= 0 and work[ATTEMPTS, lane] > MAX_ATTEMPTS:
            status[row] = _STEP_LIMIT
        elif row >= 0 and not work[H, lane] > 0:
            status[row] = _TOO_SMALL
        elif row >= 0:
            at_stop = t + tiny / 4 >= work[STOP, lane]
            passed = due
            while passed < last and not _is_due(t, times[passed]):
                passed += 1
            due = report(lane, row, due, passed)
            if sampled:
                follow_step(lane, row, at_stop)
            for i in range(len(peaks)):
                peaks[i] = max(peaks[i], abs(work[job.states + i, lane]))

        # Several runs may begin and end here, if they need no step.
        while row >= 0 or taken < count:
            if row < 0:
                row, due, t, at_stop, taken = taken, 0, job.start, True, taken + 1
                begin_run(lane, row)
            if at_stop:
                begin_segment(lane, row)
            while due < last and _is_due(times[due], t):
                due = report(lane, row, due, due + 1)
            if status[row] == _PENDING and (due < last or t + tiny < job.end):
                break
            end_run(lane, row)
            row, finished = -1, finished + 1

        if at_stop or due != lane_times[lane]:
            work[ATTEMPTS, lane] = 0
        work[NEXT, lane] = times[due] if due < last else np.inf
        work[BEYOND, lane] = times[due + 1] if due + 1 < last else np.inf
        lane_rows[lane], lane_times[lane], work[ACTIVE, lane] = row, due, row >= 0
    return steps
