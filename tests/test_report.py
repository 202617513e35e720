import csv
import re
from html.parser import HTMLParser

import numpy as np
import openpyxl
import pandas as pd
import pytest
from matplotlib.collections import QuadMesh
from numpy.testing import assert_allclose
from support import UNIT, formula, oral

import gsadist as gs
from gsadist.cli.shell import write_frame

HOSTILE = ["<script>alert(1)</script>", "=1+1", r"$\frac$"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)


def test_users_text_stays_text(run, tmp_path):
    priors = {f"x{i + 1}": UNIT | {"description": x, "unit": x} for i, x in enumerate(HOSTILE)}
    outputs = dict.fromkeys(HOSTILE, "x1 + x2 * x3")
    results = run(formula(outputs, parameters=priors, title=HOSTILE[0] + "\v"), samples=128)

    page = Page(gs.write_report(results, tmp_path / "r.html"))
    assert [tag for tag, _ in page.tags].count("script") == 1  # the one that sorts
    assert set(HOSTILE) <= set(page.texts)
    assert HOSTILE[0] not in results._repr_html_() + results.study._repr_html_()

    book = openpyxl.load_workbook(gs.write_report(results, tmp_path / "r.xlsx"))
    cells = [cell for sheet in book for row in sheet for cell in row]
    assert {cell.data_type for cell in cells if cell.value == "=1+1"} == {"s"}
    write_frame(results.table(), str(tmp_path / "t.csv"))
    with open(tmp_path / "t.csv", encoding="utf-8") as file:
        assert not any(cell.startswith("=") for row in csv.reader(file) for cell in row)


@pytest.mark.parametrize("method", ["sobol", "efast", "morris", "shapley"])
def test_a_report_opens_with_its_finding_and_needs_no_network(run, tmp_path, method):
    study = formula("x1 + 2 * x2 + x3 / 1000", 3)
    page = Page(gs.write_report(run(study, method=method), tmp_path / "r.html"))
    text = " ".join(page.texts)
    assert re.search(r"Influential.*?: x2, x1\..*?Negligible.*?: x3\..*?has converged", text, re.S)
    links = [x for _, keys in page.tags for key, x in keys.items() if key in ("src", "href")]
    assert len(links) >= 3
    assert all(link.startswith("data:image/png") for link in links)


def test_a_report_never_writes_over_a_study(run, tmp_path):
    with pytest.raises(gs.InputError, match=r"must end in \.html"):
        gs.write_report(run("ishigami", samples=64), tmp_path / "study.toml")


def test_figures_show_the_indices_and_mask_the_undefined(run):
    results = run(oral(outputs={"times": [0, 1, 8]}), samples=512)
    total = results.indices().total.squeeze().to_pandas()
    total = total.loc[total.max(axis=1).sort_values(ascending=False).index]

    ax = gs.plot.heatmap(results).axes[0]
    cells = next(x for x in ax.collections if isinstance(x, QuadMesh)).get_array()
    assert [label.get_text() for label in ax.get_yticklabels()] == list(total.index)
    assert cells.mask[:, 0].all()
    assert_allclose(cells[:, 1:], total.values[:, 1:])
    bars = gs.plot.ranking(results).axes[0].containers
    assert_allclose(bars[0].datavalues + bars[1].datavalues, total.max(axis=1), atol=0.02)
    assert_allclose(gs.plot.over_time(results).axes[0].lines[0].get_ydata(), total.values[0])
    median = gs.plot.bands(results).axes[0].lines[0].get_ydata()
    assert_allclose(median, results.outputs.a.median("sample").squeeze(), 0.05)


def test_comparisons_are_drawn(run):
    names = ("independent", "latent", "grouped", "kucherenko")
    comparison = gs.compare({name: run("algebraic-1", correlated=name) for name in names})
    labels = {x.get_text() for x in gs.plot.treatments(comparison).axes[0].get_yticklabels()}
    assert {"X1", "X1 (unique part)", "X1+X4", "eta"} <= labels
    assert len(gs.plot.agreement(comparison).axes) == 6
    assert len(gs.plot.convergence(comparison).axes[0].lines) == 5
    assert len(gs.plot.overlap(comparison).axes[0].get_xticklabels()) == 4


def test_a_fit_is_reported_before_and_after_sampling(client, tmp_path):
    data = pd.DataFrame({"time": [1, 4, 8, 24], "value": ["1.6", "1.7", "1", "<0.2"]})
    for figures, options in ((1, {"prior_only": True}), (5, {})):
        store = tmp_path / "fit.zarr"
        fit = gs.calibrate(oral(), data, store, client=client, warmup=20, draws=20, **options)
        page = Page(gs.write_report(store, tmp_path / "r.html"))
        assert [tag for tag, _ in page.tags].count("img") == figures
    drawn = gs.plot.observed_predicted(fit).axes[0].lines[0].get_xydata()
    assert_allclose(drawn, np.column_stack([fit.predictions().predicted[:3], [1.6, 1.7, 1]]))
