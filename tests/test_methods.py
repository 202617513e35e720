import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support import UNIT, formula, oral, reference

import gsadist as gs
from gsadist.methods.base import Tile
from gsadist.methods.sequence import directions, sobol_points, uniforms

V1, V2, V13 = 0.5 * (1 + 0.1 * np.pi**4 / 5) ** 2, 49 / 8, 0.01 * np.pi**8 * 8 / 225
V = V1 + V2 + V13
ISHIGAMI = {"main": np.array([V1, V2, 0]) / V, "total": np.array([V1 + V13, V2, V13]) / V}
PROBLEM = {"num_vars": 3, "names": ["x1", "x2", "x3"], "bounds": [[-np.pi, np.pi]] * 3}
VARIANCE_METHODS = ["sobol", "jansen", "homma-saltelli", "owen", "efast"]


@given(st.integers(0, 5000), st.integers(1, 200), st.integers(0, 3))
def test_any_rows_of_a_sequence_can_be_made_alone(start, count, seed):
    stop = start + count
    assert_array_equal(sobol_points(seed, start, stop, 5), sobol_points(seed, 0, stop, 5)[start:])
    assert_array_equal(uniforms(seed, 1, start, stop, 3), uniforms(seed, 1, 0, stop, 3)[start:])


def test_direction_numbers_are_scipys_and_scrambling_keeps_the_balance():
    from scipy.stats import qmc

    points = qmc.Sobol(300, scramble=False).random(1024)
    assert_array_equal(directions(300)[:10] / 2.0**52, points[2 ** np.arange(1, 11) - 1])
    cells = np.sort((sobol_points(3, 1024, 2048, 300) * 1024).astype(int), axis=0)
    assert (cells == np.arange(1024)[:, None]).all()


@pytest.mark.parametrize("method", VARIANCE_METHODS)
def test_ishigami_matches_its_closed_form_and_intervals_cover_it(run, method):
    table = run("ishigami", method=method, samples=8192).table()
    for name, exact in ISHIGAMI.items():
        assert_allclose(table[name], exact, atol=0.025)
    assert table.main_low[2] <= 1e-4
    assert table.main_high[2] >= 0


@pytest.mark.parametrize("method", VARIANCE_METHODS)
def test_the_g_function_matches_its_closed_form(run, method):
    a = np.array([0, 1, 4.5, 9, 99, 99])
    text = " * ".join(f"(abs(4 * x{i + 1} - 2) + {x}) / {1 + x}" for i, x in enumerate(a))
    parts = 1 / (3 * (1 + a) ** 2)
    variance = np.prod(1 + parts) - 1
    table = run(formula(text, 6), method=method, samples=8192).table()
    assert_allclose(table.main, parts / variance, atol=0.02)
    assert_allclose(table.total, parts / (1 + parts) * (1 + variance) / variance, atol=0.02)


def test_sobol_equals_salib_on_the_same_runs(run):
    from SALib.analyze import sobol

    results = run("ishigami", samples=4096, second_order=True)
    y = results.outputs.squeeze().compute()
    theirs = sobol.analyze(
        PROBLEM, np.column_stack([y.a, y.ab, y.ba, y.b]).ravel(), num_resamples=2
    )
    assert_allclose(results.table().main, theirs["S1"], atol=1e-5)
    assert_allclose(results.table().total, theirs["ST"], rtol=1e-10)
    second = results.table("pair").second
    assert_allclose(second, theirs["S2"][np.triu_indices(3, 1)], atol=0.01)
    assert_allclose(second, [0, V13 / V, 0], atol=0.01)


def test_three_estimators_read_the_same_runs(run):
    results = run("ishigami", samples=1000)
    y = results.outputs.squeeze().compute()
    both = np.concatenate([y.a, y.b])
    a, b, ab = (x - both.mean() for x in (y.a.values[:, None], y.b.values[:, None], y.ab.values))
    jansen, homma = (results.table(estimator=name) for name in ("jansen", "homma-saltelli"))
    assert_allclose(jansen.main, 1 - ((b - ab) ** 2).mean(axis=0) / 2 / both.var())
    assert_allclose(homma.main, (b * ab).mean(axis=0) / both.var())
    assert_allclose(homma.total, 1 - (a * ab).mean(axis=0) / both.var())
    with pytest.raises(gs.InputError, match="cannot read runs"):
        results.table(estimator="owen")


@pytest.mark.filterwarnings("ignore:FAST confidence")
def test_efast_equals_salib_on_the_same_runs(run):
    from SALib.analyze import fast

    results = run("ishigami", method="efast", samples=1025, replicates=1)
    theirs = fast.analyze(
        PROBLEM, results.outputs.curve.squeeze().values.T.ravel(), num_resamples=2
    )
    assert_allclose(results.table().main, theirs["S1"], rtol=1e-8, atol=1e-12)
    assert_allclose(results.table().total, theirs["ST"], rtol=1e-8)


def test_efast_grows_by_replicates_and_its_bias_makes_nothing_influential(run):
    study = formula("exp(3 * x1 * x2) * (x2 > 0.3) + 1e-9 * x3", 3)
    first = run(study, "grown", method="efast", samples=129)
    assert first.table().total[2] > 0.01
    assert first.screening(cutoff=0.005).verdict["x3"] != "influential"
    more = run(study, "grown", method="efast", samples=129, replicates=8)
    assert more.outputs.curve.dims[:3] == ("replicate", "sample", "parameter")
    assert_allclose(more.table(samples=5).total, first.table().total)


def test_morris_equals_salib_on_the_same_runs(run):
    from SALib.analyze import morris

    results = run("ishigami", method="morris", samples=40, levels=6, grid="bounds")
    rows, y = results.store.method.rows(Tile(0, 40)), results.outputs.squeeze().compute()
    x = np.concatenate([rows["start"][:, None], rows["moved"]], axis=1)
    order = (x != x[:, :1]).sum(axis=2).argsort()
    x = np.take_along_axis(x, order[..., None], axis=1).reshape(-1, 3)
    y = np.take_along_axis(np.column_stack([y.start, y.moved]), order, axis=1).ravel()
    theirs, ours = morris.analyze(PROBLEM, x, y, num_levels=6, num_resamples=2), results.table()
    for name in ("mu", "mu_star", "sigma"):
        assert_allclose(ours[name], theirs[name], atol=1e-7)
    assert_allclose(ours.sigma_norm, theirs["sigma"] / theirs["mu_star"].max(), atol=1e-7)


def test_optimised_trajectories_are_more_spread_and_cannot_be_extended(run):
    from scipy.spatial.distance import pdist

    def spread(results):
        return pdist(results.store.method.rows(Tile(0, 6))["moved"].reshape(-1, 3)).mean()

    chosen = run("ishigami", "chosen", method="morris", samples=6, candidates=40)
    assert spread(chosen) > spread(run("ishigami", method="morris", samples=6))
    with pytest.raises(gs.InputError, match="another study"):
        run("ishigami", "chosen", method="morris", samples=8, candidates=40)


@pytest.mark.parametrize("method", ["sobol", "owen", "shapley"])
def test_a_group_has_its_members_joint_effect(run, method):
    study = gs.load_study("ishigami").replace(groups={"odd": ["x1", "x3"]})
    results = run(study, method=method, samples=4096)
    assert_allclose(results.table().iloc[:, 4], [1 - V2 / V, V2 / V], atol=0.02)
    assert results.screening().verdict.to_dict() == {
        "x2": "influential",
        "x1": "undecided",
        "x3": "undecided",
    }


def test_morris_gives_a_group_only_mu_star(run):
    table = run(
        formula("x1 + x2 + 3 * x3", 3, groups={"g": ["x1", "x2"]}), method="morris", samples=512
    ).table()
    assert_allclose(table.mu_star, [1, 3], atol=0.1)
    assert table.mu.isna().tolist() == table.sigma.isna().tolist() == [True, False]


@pytest.mark.parametrize(
    ("name", "subset"), [("acetaminophen", "full"), ("acetaminophen-21", "original")]
)
def test_acetaminophen_matches_its_converged_indices(run, name, subset):
    results = run(name, samples=8192)
    expected = reference("acetaminophen_indices").query("set == @subset")
    both = expected.merge(results.table(), on=["parameter", "compound", "time"])
    assert len(both) == len(expected)
    assert_allclose(both[["main_y", "total_y"]], both[["main_x", "total_x"]], atol=0.03)
    assert (both[both.parameter.str.startswith("PG_")].iloc[:, -6:] == 0).all(axis=None)
    verdicts = results.screening(rule="main-or-interaction").verdict
    # SULT_Km_apap, the paper's eleventh of the original set, lies on the cut-off.
    influential = set(verdicts.index[verdicts == "influential"]) - {"SULT_Km_apap"}
    enzymes = {"SULT_VmaxC", "UGT_VmaxC", "Vmax_AG", "Vmax_AS", "kGA_syn", "kPAPS_syn"}
    clearances = {"CLC_APAP", "CLC_AG", "CLC_AS"}
    assert influential == enzymes | clearances | {"BP_APAP" if subset == "full" else "Tg"}


def test_two_stages_pool_what_morris_finds_negligible(run):
    study = formula("x1 + 2 * x2 + 0.001 * (x3 + x4 + x5)", 5)
    results = run(study, prescreen=32, samples=1024)
    assert results.table().parameter.tolist() == ["x1", "x2", "set_aside"]
    assert results.screening().verdict.value_counts().to_dict() == {
        "negligible": 3,
        "influential": 2,
    }
    assert run(study, "0", prescreen=32, samples=1024).store.attributes["solved"] == 5120


def test_confirmation_shows_that_small_effects_add_up(run, client):
    study = formula("3 * x1 + " + " + ".join(f"0.5 * x{i}" for i in range(2, 14)), 13)
    results = run(study, samples=2048)
    assert (results.screening().verdict == "negligible").sum() == 12
    assert gs.confirm(results, client=client).table().total.item() == pytest.approx(0.25, abs=0.02)


def test_comparison_of_methods(run):
    study = formula("x1 + 2 * x2 + 4 * x3 + 0.1 * x4", 4)
    stores = {
        method: run(study, method=method, samples=512) for method in ("sobol", "owen", "morris")
    }
    comparison = gs.compare(stores, cutoff=0.1)
    assert_allclose(comparison.pairs.spearman, 1)
    assert comparison.pairs.pearson[0] > 0.999 > comparison.pairs.pearson[1]
    assert comparison.pairs.only_second.tolist() == ["", "x1", "x1"]
    widths = comparison.convergence().loc["sobol"]
    assert widths.runs.tolist() == [384, 768, 1536, 3072]
    assert widths.width.iloc[-1] < widths.width.iloc[0]


def test_measures_from_stored_runs(run):
    from SALib.analyze import pawn
    from scipy.stats import rankdata

    results = run(formula("exp(x1 - 2 * x2) + x3**2", 3), samples=512)
    stored = results.outputs.squeeze().compute()
    x, y = np.concatenate([stored.a_inputs, stored.b_inputs]), np.concatenate([stored.a, stored.b])
    precision = np.linalg.inv(np.corrcoef(rankdata(np.column_stack([x, y]), axis=0).T))
    partial = -precision[:3, 3] / np.sqrt(np.diag(precision)[:3] * precision[3, 3])
    assert_allclose(results.measure("prcc").prcc.squeeze(), partial)
    assert_allclose(
        results.measure("pawn").pawn.squeeze(), pawn.analyze(PROBLEM, x, y)["median"], atol=0.01
    )
    assert_allclose(results.bands([0.1, 0.5]).value.squeeze(), np.quantile(y, [0.1, 0.5]))


def test_delta_matches_quadrature(run):
    from scipy.stats import norm

    grid = np.linspace(-9, 9, 721)
    gaps = abs(norm.pdf(grid, 0, 2**0.5) - norm.pdf(grid, grid[:, None]))
    exact = np.trapezoid(norm.pdf(grid) * np.trapezoid(gaps, grid) / 2, grid)
    study = formula("x1 + x2", 3, {"distribution": "normal", "mean": 0, "sd": 1})
    delta = run(study, samples=4096).measure("delta").delta.squeeze()
    assert_allclose(delta, [exact, exact, 0], atol=0.05)


def test_indices_weighted_by_variance_over_time(run):
    study = formula("x1 + t * x2", outputs={"times": np.linspace(0, 2, 101)})
    assert_allclose(run(study, samples=2048).weighted().total.squeeze(), [3 / 7, 4 / 7], atol=0.01)


def test_local_coefficients_match_the_closed_form():
    study = oral(doses=[{"into": "central", "amount": 100}], outputs={"times": [8]})
    assert_allclose(gs.local_sensitivities(study).coefficient.squeeze(), [-1, 0, 0], atol=1e-4)


def test_a_salib_problem_is_accepted_as_the_parameters(run):
    from SALib.test_functions import Ishigami

    model = {"python": Ishigami.evaluate, "vectorized": True}
    table = run(gs.Study(model=model, parameters=PROBLEM), samples=4096).table()
    assert_allclose(table.total, ISHIGAMI["total"], atol=0.01)
    problem = {
        "names": ["a", "b"],
        "bounds": [[0, 4, 0.25], [0, 1]],
        "dists": ["triang", "unif"],
        "groups": ["g", "g"],
    }
    study = gs.Study(model={"outputs": {"y": "a + b"}}, parameters=problem)
    assert (study.parameters["a"].mode, study.groups) == (1, {"g": ("a", "b")})
    assert study.parameters["b"] == gs.Prior(**UNIT)


def test_efasts_bias_does_not_keep_it_from_converging(run):
    priors = {name: {"distribution": "lognormal", "median": 5, "cv": 0.4} for name in ("CL", "V")}
    results = run(oral(parameters=priors), method="efast")
    assert results.indices().dummy_total.max() > 0.05
    assert results.converged
