"""What all figures share: panels, colours and labels."""

import io
import math
from typing import Any

from matplotlib.figure import Figure as _Figure

from gsadist.study import Study

#: Okabe and Ito's colours, which readers with colour blindness can tell apart.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000", "#999999")
MARKERS = "osD^vPX*"
GREY = "#666666"


class Figure(_Figure):
    """Needs no pyplot, so it is safe in scripts and threads, and still shows in a notebook."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png", dpi=110)
        return image.getvalue()


def panels(
    count: int, width: float, height: float, across: int = 3, margin: float = 0.0, **shared: Any
) -> tuple[Figure, list[Any]]:
    """`count` axes in rows, each of about that size in inches, with `margin` more for labels."""
    columns = min(count, across)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(columns * width + margin, rows * height + 0.4), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **shared).flat)
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
        ax.tick_params(labelsize=9)
    for ax in axes[count:]:
        ax.remove()
    return figure, axes[:count]


def style(i: int) -> dict[str, str]:
    return {"color": COLOURS[i % len(COLOURS)], "marker": MARKERS[(i + i // 8) % len(MARKERS)]}


def plain(text: object, limit: int = 36) -> str:
    """A user's text as a label: never mathematics, and short enough to fit."""
    text = str(text)
    return (text if len(text) <= limit else text[: limit - 1] + "…").replace("$", r"\$")


def with_unit(study: Study, name: str, label: str | None = None) -> str:
    prior = study.parameters.get(name)
    unit = study.model.units.get(name) or (prior.unit if prior else "")
    return plain(label or name) + (f" ({plain(unit)})" if unit and unit != "1" else "")


def time_label(study: Study) -> str:
    return with_unit(study, "t", "Time")
