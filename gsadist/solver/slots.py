"""The slots of the work array that all kernels share."""

(
    ZERO,
    ACTIVE,  # whether the lane has a run
    STATUS,  # pending, unless the run has failed
    T,  # its time
    H,  # the step that it proposes next
    RTOL,
    STOP,  # the next switch in time
    NEXT,  # the next output time
    BEYOND,  # the one after that
    T_BEFORE,  # the start of the last step
    H_TAKEN,  # its length
    ACCEPTED,
    ATTEMPTS,  # the steps tried since the last stop or output time
    FIRST_STEP,  # the first step that worked after the last stop, or 0 until one has
    FIRST_FREE,
) = range(15)

#: The most that `ATTEMPTS` may reach.
MAX_ATTEMPTS = 200_000
