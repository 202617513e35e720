"""The [analysis] table of a study."""

from typing import Literal

from pydantic import Field

from gsadist.priors.factors import Treatment
from gsadist.schema import Record

MAX_SAMPLES = 2**30
Rule = Literal["total", "main-or-interaction"]


class Analysis(Record):
    """How to sample, and how to judge the result."""

    method: Literal[
        "sobol", "jansen", "homma-saltelli", "owen", "efast", "morris", "shapley", "confirm"
    ] = "sobol"
    samples: int | None = Field(None, ge=2, le=MAX_SAMPLES)
    max_samples: int = Field(65536, ge=2, le=MAX_SAMPLES)
    correlated: Treatment | None = None
    cutoff: float | None = Field(None, gt=0, lt=1)
    rule: Rule = "total"
    seed: int = Field(0, ge=0, lt=2**63)
    accept_failures: bool = False
    #: Morris trajectories to run first; what they find negligible becomes one group.
    prescreen: int | None = Field(None, ge=2, le=MAX_SAMPLES)
    # sobol
    second_order: bool = False
    # efast
    replicates: int | None = Field(None, ge=1, le=10_000)
    dummy: bool = True
    allow_aliasing: bool = False
    # morris
    levels: int | None = Field(None, ge=2, le=1000)
    jump: int | None = Field(None, ge=1)
    grid: Literal["quantiles", "bounds"] = "quantiles"
    candidates: int | None = Field(None, ge=3, le=1000)
    # confirm
    fixed: tuple[str, ...] = ()
