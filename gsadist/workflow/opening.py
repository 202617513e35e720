"""Opens a store of either kind."""

from gsadist.errors import InputError
from gsadist.execution.location import Location, StorePath
from gsadist.methods.options import Rule
from gsadist.workflow.fit import Fit
from gsadist.workflow.results import Results


def open_any(
    store: Results | Fit | StorePath, cutoff: float | None = None, rule: Rule | None = None
) -> Results | Fit:
    """An analysis is judged by that cut-off and rule."""
    if not isinstance(store, Results | Fit):
        is_fit = (Location(store).attributes() or {}).get("kind") == "calibration"
        store = Fit(store) if is_fit else Results(store)
    if isinstance(store, Results):
        return store.judged_by(*store.criterion(cutoff, rule))
    if cutoff is not None or rule is not None:
        raise InputError(f"{store.store.location} is a calibration, which has no cut-off or rule.")
    return store
