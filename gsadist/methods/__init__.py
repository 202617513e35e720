"""Sensitivity methods: one file each, design beside estimator, in plain NumPy."""

from collections.abc import Mapping, Sequence

from gsadist.errors import InputError
from gsadist.methods.base import Method
from gsadist.methods.confirm import Confirm
from gsadist.methods.efast import Efast
from gsadist.methods.kucherenko import Kucherenko
from gsadist.methods.morris import Morris
from gsadist.methods.options import Analysis
from gsadist.methods.owen import Owen
from gsadist.methods.shapley import Shapley
from gsadist.methods.sobol import ESTIMATORS, Sobol
from gsadist.priors.factors import Factors
from gsadist.priors.joint import Joint

METHODS: dict[str, type[Method]] = {
    **dict.fromkeys(ESTIMATORS, Sobol),
    "owen": Owen,
    "efast": Efast,
    "morris": Morris,
    "shapley": Shapley,
    "confirm": Confirm,
}


def choose(joint: Joint, analysis: Analysis, groups: Mapping[str, Sequence[str]]) -> Method:
    """The method that an [analysis] table asks for."""
    kind, treatment = METHODS[analysis.method], analysis.correlated
    if treatment == "kucherenko" and kind is not Shapley:
        if analysis.method != "sobol":
            raise InputError(
                f'correlated = "kucherenko" has its own estimator, so it cannot be combined with '
                f'method = "{analysis.method}". Leave one of them out.'
            )
        kind = Kucherenko
    if analysis.second_order and kind is not Sobol:
        raise InputError('second_order = true needs method = "sobol" on independent factors.')
    if kind is Shapley:
        treatment = treatment or "kucherenko"
        if treatment == "latent":
            raise InputError(
                "Shapley effects share the variance among the parameters themselves, without a "
                "latent factor. Leave `correlated` out."
            )
    return kind(Factors(joint, treatment, groups), analysis)
