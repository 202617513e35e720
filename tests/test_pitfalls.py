"""Inputs that other tools get wrong. L is x1 + 2 x2, whose indices are 0.2 and 0.8."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import UNIT, formula, oral, oral_keys

import gsadist as gs
from gsadist.methods.base import Tile

L = "x1 + 2 * x2"
every_method = pytest.mark.parametrize(
    "method", ["sobol", "jansen", "owen", "efast", "morris", "shapley"]
)


def lead(results):
    table = results.table()
    return table[
        next(name for name in ("total", "mu_star_norm", "shapley") if name in table)
    ].values


def assert_is_l(values, method):
    assert_allclose(values, [0.5, 1] if method == "morris" else [0.2, 0.8], atol=0.02)


@every_method
def test_constant_outputs_are_undefined_and_spare_the_others(run, method):
    outputs = {
        "constant": "192.53",
        "zero": "0 * x1",
        "L": L,
        "noise": "(x1 + 99) + x2 - x1 - x2 - 99",
    }
    results = run(formula(outputs), method=method)
    values = lead(results).reshape(2, 4)
    assert np.isnan(values[:, [0, 1, 3]]).all()
    assert_allclose(values[:, 2], [0.5, 1] if method == "morris" else [0.2, 0.8], atol=0.05)
    assert results.converged
    assert set(results.screening().compound) == {"L"}


@every_method
def test_a_mass_balance_is_undefined(run, method):
    keys = oral_keys()
    keys["model"]["states"]["urine"], keys["model"]["rates"]["urine"] = 0, "ke * central"
    keys["model"]["outputs"] |= {"total": "gut + central + urine", "balance": "100 - total"}
    results = run(gs.Study(**keys), method=method, samples=256)
    assert np.isnan(lead(results)).reshape(3, 3, -1).mean(axis=(0, 2)).tolist() == [0, 1, 1]


def test_an_output_that_varies_only_by_solver_error_is_undefined(run):
    rates = {"x": "-w * y", "y": "w * x"}
    model = {
        "states": {"x": 1, "y": 0},
        "rates": rates,
        "outputs": {"x": "x", "radius": "x^2 + y^2"},
    }
    results = run(
        gs.Study(model=model, parameters={"w": UNIT}, outputs={"times": [9]}), samples=256
    )
    assert_allclose(lead(results), [1, np.nan], atol=0.05)


@every_method
@pytest.mark.parametrize("text", [f"{L} + 1e9", f"({L}) * 1e200", f"({L}) * 1e-200"])
def test_offset_and_scale_change_nothing(run, method, text):
    assert_is_l(lead(run(formula(text), method=method, samples=2048)), method)


@every_method
def test_one_failed_run_is_left_out_and_reported(run, method):
    clean = formula(L).with_analysis(method=method, samples=2048).method
    rows = next(iter(clean.rows(Tile(0, 1, 0 if method == "efast" else None)).values()))
    x1, x2 = rows.reshape(-1, 2)[0].tolist()
    if method == "morris":  # Its grid repeats points, so a finer one is needed for a rare failure.
        study = formula(f"nan if x1 < 0.002 and x2 < 0.5 else {L}", analysis={"levels": 1000})
    else:
        study = formula(f"nan if x1 == {x1!r} and x2 == {x2!r} else {L}")
    results = run(study, method=method, samples=2048)
    assert_is_l(lead(results), method)
    assert "failed" in " ".join(results.notes())


@pytest.mark.parametrize("method", ["sobol", "jansen", "owen", "shapley"])
def test_a_parameter_whose_tail_fails_is_undecided(run, method):
    results = run(
        formula(f"{L} + (nan if x3 > 0.996 else 0)", 3),
        method=method,
        samples=4096,
        accept_failures=method == "owen",
    )
    assert results.screening().verdict.to_dict() == {
        "x2": "influential",
        "x1": "influential",
        "x3": "undecided",
    }


@every_method
def test_failures_in_half_the_prior_are_refused_but_kept(run, method, tmp_path):
    study = formula("nan if x1 > 0.5 else x1 + x2")
    with pytest.raises(gs.InputError, match=r"predicted by x1\."):
        run(study, "half", method=method, samples=512)
    results = gs.open_results(tmp_path / "half.zarr")
    with pytest.raises(gs.InputError, match="The runs are kept"):
        results.indices().compute()
    if method != "efast":
        assert len(results.table(accept_failures=True)) == 2
        assert results.status()["state"] == "finished"


def test_morris_does_not_blow_up_rounding_noise(run):
    results = run(formula(f"{L} + 0.0001 * x3", 3), method="morris")
    assert results.screening().verdict["x3"] == "negligible"
    assert_allclose(results.table().mu_star, [1, 2, 1e-4])
    assert results.table().sigma_norm.max() < 1e-6


def test_morris_never_reaches_the_ends_of_an_unbounded_prior(run):
    lognormal = {"distribution": "lognormal", "median": 1, "sdlog": 1}
    assert np.isfinite(
        run(formula("log(x1) + x2", 2, lognormal), method="morris").table().mu_star
    ).all()


@pytest.mark.parametrize("waves", [2, 3, 4, 8])
def test_morris_sees_periodic_responses(run, waves):
    assert run(formula(f"sin({waves} * pi * x1) + x2"), method="morris").table().mu_star[0] > 0.5


def test_efast_refuses_too_few_samples_and_says_how_many(run):
    study = formula(" + ".join(f"x{i + 1}" for i in range(20)), 20)
    with pytest.raises(gs.InputError, match="at least 1217 samples"):
        run(study, method="efast", samples=257)
    assert_allclose(run(study, method="efast", samples=1217).table().main, 0.05, atol=0.012)


@every_method
def test_logs_during_a_lag_are_floored_and_reported(run, method):
    study = oral(
        doses=[{"into": "gut", "amount": 100, "time": "ka"}],
        outputs={"times": [1, 8], "transform": "log"},
    )
    results = run(study, method=method, samples=512)
    assert lead(results).reshape(3, 2)[2, 0] > 0.9
    assert results.indices().floored.squeeze().values == pytest.approx([0.477, 0], abs=0.05)
    assert "floored at" in " ".join(results.notes())


def test_a_logarithm_needs_a_floor_and_positive_values(run):
    with pytest.raises(gs.InputError, match="no default floor"):
        run(formula("x1 - 0.5", outputs={"transform": "log"}))
    with pytest.raises(gs.InputError, match="has no logarithm"):
        run(formula("x1 - 0.0005 + 0 * x2", outputs={"transform": "log"}), samples=4096)


def test_the_pilot_tightens_the_solver_for_an_output_that_barely_varies(run):
    narrow = {"distribution": "uniform", "low": 1, "high": 1.00001}
    model = {"states": {"A": 1}, "rates": {"A": "-(x1 + 2 * x2) * A"}}
    results = run(
        gs.Study(model=model, parameters={"x1": narrow, "x2": narrow}, outputs={"times": [3]}),
        samples=1024,
    )
    assert results.store.tolerances.rtol < 1e-6
    assert_is_l(lead(results), "sobol")


def test_a_transform_that_the_stored_runs_cannot_bear_is_refused(run):
    wide = {"distribution": "loguniform", "low": 0.01, "high": 1000}
    model = {"states": {"A": 1}, "rates": {"A": "-k * A"}}
    results = run(
        gs.Study(model=model, parameters={"k": wide}, outputs={"times": [1]}), samples=256
    )
    assert results.table(transform="log", floor=1e-4).total.item() == pytest.approx(1, abs=0.1)
    with pytest.raises(gs.InputError, match="too coarse"):
        results.table(transform="log", floor=1e-30)


@pytest.mark.parametrize(
    "prior", [UNIT, {"distribution": "discrete", "values": [0, 1], "probabilities": [0.999, 0.001]}]
)
def test_a_rare_value_is_found_before_growth_stops(run, prior):
    study = formula("x1 + 100 * (x2 > 0.9995)", parameters={"x1": UNIT, "x2": prior})
    with warnings.catch_warnings(action="ignore", category=gs.ConvergenceWarning):
        assert run(study).screening().verdict["x2"] == "influential"


@pytest.mark.parametrize("options", [{"method": "morris"}, {"samples": 64}])
def test_a_value_that_no_run_tried_is_not_negligible(run, options):
    priors = {"x1": UNIT, "x2": {"distribution": "bernoulli", "p": 0.001}}
    verdicts = run(formula("x1 + 100 * x2", parameters=priors), **options).screening().verdict
    assert verdicts["x2"] == "undecided"


def test_a_ratio_that_sometimes_divides_by_zero_is_refused(run):
    study = formula(
        None,
        model={"parameters": {"k": 1}, "outputs": {"y": "max(x1 - 0.1, 0) * (1 + k * x2)"}},
        scenarios={"a": {}, "b": {"set": {"k": 2}}},
        outputs={"ratios": ["b / a"]},
    )
    with pytest.raises(gs.InputError, match="y in b/a divides by 0 in some runs"):
        run(study)


def test_tmax_on_a_plateau_is_no_solver_noise(run):
    infusion = [{"into": "central", "amount": 100, "duration": 500}]
    results = run(oral(doses=infusion, outputs={"times": [600], "metrics": ["tmax"]}), samples=256)
    assert_allclose(results.outputs.metric_a, 500)
    assert results.indices().metric_total.isnull().all()


def test_delta_of_a_binary_output_matches_its_closed_form(run):
    delta = run(formula("x1 > 0.5"), samples=4096).measure("delta").delta
    assert_allclose(delta.values.ravel(), [0.5, 0], atol=0.03)


def test_a_smaller_request_replaces_an_interrupted_larger_one(run):
    with pytest.warns(gs.ConvergenceWarning):
        run(formula(L), "s", samples=2**20, max_runs=4000)
    assert run(formula(L), "s", samples=512).status()["state"] == "finished"
    assert run(formula(L), "s", samples=2048).outputs.equals(run(formula(L), samples=2048).outputs)
