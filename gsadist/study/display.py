"""How studies and results display in a notebook. pandas escapes every cell."""

from collections.abc import Iterable, Mapping
from html import escape

import pandas as pd

from gsadist.priors.distributions import Prior


def priors_frame(nominal: Mapping[str, float], priors: Mapping[str, Prior]) -> pd.DataFrame:
    rows = [
        (name, nominal[name], str(p), p.unit, p.source, p.description) for name, p in priors.items()
    ]
    return pd.DataFrame(
        rows, columns=["parameter", "nominal", "prior", "unit", "source", "description"]
    )


def html(heading: object, frame: pd.DataFrame, notes: Iterable[str] = ()) -> str:
    table = frame.to_html(index=False, na_rep="", max_rows=60, float_format="{:.3g}".format)
    paragraphs = "".join(f"<p>{escape(note)}</p>" for note in notes)
    return f"<p><b>{escape(repr(heading).strip('<>'))}</b></p>{table}{paragraphs}"
