"""The slots of the work array that the driver and the generated kernels share.

Numba's cache holds these numbers but watches only `driver.py`, so touch that file after a change.
"""

(
    ZERO,
    ACTIVE,  # whether the lane has a run
    T,  # its time
    H,  # the step that it proposes next
    RTOL,
    STOP,  # the next switch in time
    NEXT,  # the next output time
    BEYOND,  # the one after that
    FOLLOWED,  # whether the driver looks inside every step
    T_BEFORE,  # the start of the last step
    H_TAKEN,  # its length
    ACCEPTED,
    ATTEMPTS,  # the steps tried since the last stop or output time
    FIRST_STEP,  # the first step that worked after the last stop, or 0 until one has
    EARLIEST,  # the times that outputs may take `t` for
    LATEST,
    FIRST_FREE,
) = range(17)

#: The order of the kernels' addresses.
KERNELS = ("start", "jump", "segment", "step", "observe")
START, JUMP, SEGMENT, STEP, OBSERVE = range(5)

#: The most that `ATTEMPTS` may reach.
MAX_ATTEMPTS = 200_000
