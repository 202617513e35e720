"""Every figure, as `gsadist.plot`."""

from gsadist.report.calibration import fits, observed_predicted, posteriors, prior_check, traces
from gsadist.report.comparison import agreement, overlap, treatments
from gsadist.report.sensitivity import bands, convergence, heatmap, morris, over_time, ranking

__all__ = [
    "agreement", "bands", "convergence", "fits", "heatmap", "morris", "observed_predicted",
    "over_time", "overlap", "posteriors", "prior_check", "ranking", "traces", "treatments",
]  # fmt: skip
