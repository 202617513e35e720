"""Runs any model's kernels over a batch, refilling each lane as soon as its run ends.

A lane has its own time, step and next stop, so no result depends on its neighbours.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic

from gsadist.models.batch import Status
from gsadist.solver.emit import LANES
from gsadist.solver.slots import (
    ACCEPTED,
    ACTIVE,
    FIRED,
    H_TAKEN,
    INTERPOLATES,
    JUMP,
    OBSERVE,
    RTOL,
    SEGMENT,
    START,
    STEP,
    STOP,
    T_BEFORE,
    TARGET,
    THETA,
    VALID,
    WHEN,
    H,
    T,
)
from gsadist.solver.system import RESOLUTION

#: Attempted steps between two stops or output times.
MAX_STEPS = 200_000
_MAX_CASCADE = 100
_FIRST_STEP = 1e-5
#: Peaks closer than this many relative tolerances are equally high.
_TIE = 3
_PENDING, _OK = int(Status.PENDING), int(Status.OK)
_STEP_LIMIT, _TOO_SMALL = int(Status.STEP_LIMIT), int(Status.STEP_TOO_SMALL)
_INVALID_DOSE = int(Status.INVALID_DOSE)

#: The statistics kept for each track, in order.
STATISTICS = ("auc", "cmax", "tmax", "cmin", "trough", "time_above")
AUC, CMAX, TMAX, CMIN, TROUGH, ABOVE = range(6)
#: Each step is sampled at these fractions, which fix the solver's quartic interpolant.
FRACTIONS = np.linspace(0, 1, 5)
_TO_POWERS = np.linalg.inv(np.vander(FRACTIONS, increasing=True))

_jit: Any = njit(cache=True, nogil=True, error_model="numpy")
_inline: Any = njit(inline="always")
_intrinsic: Any = intrinsic


class Job(NamedTuple):
    """What the driver knows of a model. The integers are slots of the work array."""

    kernels: np.ndarray
    inputs: int
    states: int
    outputs: int
    times: np.ndarray
    start: float
    end: float
    resolution: float
    longest_step: float
    has_jumps: bool
    #: Per track: compound, start, end, threshold, the slot of its area, whether it is sampled.
    tracks: np.ndarray


@_intrinsic
def _call(context: Any, address: Any, pointer: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [args[1].type])
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), [args[1]])
        return context.get_dummy_value()

    return types.void(address, pointer), generate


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
    memory = work.ctypes.data
    count, compounds, last = values.shape
    sampled = len(tracks) > 0 and bool(tracks[:, 5].any())
    lanes = np.zeros((5, LANES), np.int64)
    row, due, steps, at_stop, restarted = lanes[0], lanes[1], lanes[2], lanes[3], lanes[4]
    restart = np.zeros(LANES)  # the first step that worked after the last stop
    samples = np.zeros((len(FRACTIONS), compounds, LANES))
    row[:] = -1
    taken = running = total = 0
    attention = True
    while True:
        while attention:
            # Refill.
            attention = fresh = False
            for lane in range(LANES):
                work[ACTIVE, lane] = row[lane] < 0 and taken < count
                if work[ACTIVE, lane]:
                    for i in range(rows.shape[1]):
                        work[job.inputs + i, lane] = rows[taken, i]
                    row[lane], due[lane], at_stop[lane] = taken, 0, 1
                    work[T, lane], restart[lane] = job.start, _FIRST_STEP * (job.end - job.start)
                    work[H, lane] = restart[lane]
                    taken, running, fresh = taken + 1, running + 1, True
            if fresh:
                _call(kernels[START], memory)

            # Give doses, and begin the next segment.
            stopped = False
            for lane in range(LANES):
                work[ACTIVE, lane] = at_stop[lane]
                stopped |= at_stop[lane] != 0
            if stopped:
                for attempt in range(_MAX_CASCADE if job.has_jumps else 0):
                    _call(kernels[JUMP], memory)
                    again = False
                    for lane in range(LANES):
                        if at_stop[lane] and work[FIRED, lane]:
                            again = True
                            if attempt == _MAX_CASCADE - 1:
                                status[row[lane]] = _STEP_LIMIT
                    if not again:
                        break
                _call(kernels[SEGMENT], memory)
                for lane in range(LANES):
                    if at_stop[lane]:
                        at_stop[lane], steps[lane], restarted[lane] = 0, 0, 1
                        work[H, lane] = min(work[H, lane], 2 * restart[lane])
                        work[ACCEPTED, lane] = 1
                        if not work[VALID, lane]:
                            status[row[lane]] = _INVALID_DOSE

            # Report the outputs that are due now.
            report = False
            for lane in range(LANES):
                now = (
                    row[lane] >= 0 and due[lane] < last and _is_due(times[due[lane]], work[T, lane])
                )
                work[ACTIVE, lane], work[THETA, lane] = now, 1
                if now:
                    work[WHEN, lane], report = times[due[lane]], True
            if report:
                _call(kernels[OBSERVE], memory)
            for lane in range(LANES):
                r = row[lane]
                if work[ACTIVE, lane]:
                    for c in range(compounds):
                        values[r, c, due[lane]] = work[job.outputs + c, lane]
                    due[lane], steps[lane] = due[lane] + 1, 0
                    if due[lane] < last and _is_due(times[due[lane]], work[T, lane]):
                        attention = True
                        continue
                ended = due[lane] == last and work[T, lane] + tiny >= job.end
                if r >= 0 and (ended or status[r] != _PENDING):
                    status[r] = max(status[r], _OK)
                    for i in range(len(tracks)):
                        area = work[int(tracks[i, 4]), lane]
                        statistics[(r * len(tracks) + i) * len(STATISTICS) + AUC] = area
                    row[lane], running, attention = -1, running - 1, True
        if not running:
            return total

        # Aim at the last output time within reach; those before it are interpolated.
        for lane in range(LANES):
            target, inside, i = min(work[STOP, lane], job.end), sampled, due[lane]
            if row[lane] < 0:
                work[T, lane], work[H, lane], target = 0, 1, 1
            elif i < last and times[i] < target:
                reach = work[T, lane] + 1.05 * work[H, lane]
                if target <= reach:
                    inside = True
                else:
                    while i + 1 < last and times[i + 1] <= reach:
                        i, inside = i + 1, True
                    target = times[i]
            work[TARGET, lane], work[INTERPOLATES, lane] = target, inside
        _call(kernels[STEP], memory)
        total += running

        passed = False
        for lane in range(LANES):
            r, t = row[lane], work[T, lane]
            if r < 0:
                continue
            steps[lane] += 1
            if steps[lane] > MAX_STEPS:
                status[r], attention = _STEP_LIMIT, True
            elif not work[H, lane] > 4e-16 * abs(t) + 1e-20 * tiny:
                status[r], attention = _TOO_SMALL, True
            if work[ACCEPTED, lane]:
                if restarted[lane]:
                    restart[lane], restarted[lane] = max(work[H_TAKEN, lane], work[H, lane] / 2), 0
                at_stop[lane] = t + tiny / 4 >= work[STOP, lane]
                attention |= t + tiny >= work[TARGET, lane]
                passed |= due[lane] < last and not _is_due(t, times[due[lane]])
                for i in range(len(peaks)):
                    peaks[i] = max(peaks[i], abs(work[job.states + i, lane]))

        while passed:
            passed = False
            for lane in range(LANES):
                i = due[lane]
                inside = row[lane] >= 0 and i < last and not _is_due(work[T, lane], times[i])
                work[ACTIVE, lane] = inside
                if inside:
                    work[WHEN, lane], passed = times[i], True
                    work[THETA, lane] = (times[i] - work[T_BEFORE, lane]) / work[H_TAKEN, lane]
            if passed:
                _call(kernels[OBSERVE], memory)
                for lane in range(LANES):
                    if work[ACTIVE, lane]:
                        for c in range(compounds):
                            values[row[lane], c, due[lane]] = work[job.outputs + c, lane]
                        due[lane] += 1

        if sampled:
            for point in range(len(FRACTIONS)):
                for lane in range(LANES):
                    work[ACTIVE, lane], work[THETA, lane] = row[lane] >= 0, FRACTIONS[point]
                    # Just inside the step, so that a switch at either end is not seen.
                    h = work[H_TAKEN, lane]
                    offset = min(max(FRACTIONS[point] * h, 2 * tiny), h - 2 * tiny)
                    work[WHEN, lane] = work[T_BEFORE, lane] + offset
                _call(kernels[OBSERVE], memory)
                for c in range(compounds):
                    for lane in range(LANES):
                        samples[point, c, lane] = work[job.outputs + c, lane]
            for lane in range(LANES):
                t, h = work[T_BEFORE, lane], work[H_TAKEN, lane]
                if row[lane] < 0 or not work[ACCEPTED, lane]:
                    continue
                for i in range(len(tracks)):
                    if tracks[i, 5] and tracks[i, 1] <= t + h / 2 < tracks[i, 2]:
                        c = int(tracks[i, 0])
                        v = (samples[0, c, lane], samples[1, c, lane], samples[2, c, lane],
                             samples[3, c, lane], samples[4, c, lane])  # fmt: skip
                        at = (row[lane] * len(tracks) + i) * len(STATISTICS)
                        closes = at_stop[lane] != 0 or t + h + tiny >= job.end
                        follow(v, t, h, closes, work[RTOL, lane], tracks[i, 3], statistics, at)
