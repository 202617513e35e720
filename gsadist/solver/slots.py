"""The slots of the work array that the driver and the generated kernels share."""

(
    ZERO,
    T,  # each lane's time
    H,  # the step that it proposes next
    TARGET,  # the time that it must not pass
    INTERPOLATES,  # whether values inside this step will be read
    RTOL,
    T_BEFORE,  # the start of the last step
    H_TAKEN,  # its length
    ACCEPTED,
    ACTIVE,  # the lanes that a masked kernel changes
    VALID,  # whether the doses make sense
    FIRED,  # whether `jump` changed anything
    STOP,  # the next switch in time
    THETA,  # where in the last step to observe; outside [0, 1) for the current state
    WHEN,  # the time that this stands for
    FIRST_FREE,
) = range(16)

#: The order of the kernels' addresses.
KERNELS = ("start", "jump", "segment", "step", "observe")
START, JUMP, SEGMENT, STEP, OBSERVE = range(5)
