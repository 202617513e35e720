import math

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.integrate import solve_ivp
from scipy.linalg import expm
from support import oral, oral_keys, reference

import gsadist as gs
from gsadist.models.batch import Request, Status
from gsadist.solver import slots
from gsadist.solver.compiled import CompiledModel


def system(states, rates, times, doses=(), **model):
    keys = {"states": states, "rates": rates, **model}
    return gs.Study(model=keys, doses=doses, outputs={"times": times})


def test_acetaminophen_matches_the_reference_at_default_settings():
    y = gs.simulate("acetaminophen", reference("acetaminophen_trajectory_parameters"))
    expected = reference("acetaminophen_trajectories").set_index(["sample", "compound", "time"])
    assert_allclose(y.to_series()[expected.index], expected.value, rtol=1e-4, atol=1e-9)


def test_midazolam_matches_the_reference():
    expected, study = reference("midazolam_trajectories"), gs.load_study("midazolam")
    study = study.replace(outputs=study.outputs.replace(times=expected.time.unique()))
    subjects = expected.iloc[::8]
    table = subjects[list(study.parameters)]
    assert_allclose(gs.simulate(study, table).values.ravel(), expected.concentration, 1e-4, 1e-9)
    assert_allclose(gs.simulate(study, table, metrics=True).values.ravel(), subjects.auc, 1e-4)


def test_a_step_has_order_five_and_its_interpolant_order_four():
    # y = 1 / (1 + t²) depends on both the state and time.
    model = gs.OdeModel(states={"y": 1}, rates={"y": "-2 * t * y**2"})
    compiled = CompiledModel(model, [], Request((), ("y",), (1.0,)))
    work, state = compiled.workspace(1e3, 1e3), compiled._kernels.memory.states
    call, h = compiled._code.call, 0.2 / 2.0 ** np.arange(8)
    for lane in range(8):
        call("start", work[:, lane], np.empty(0))
    work[slots.T], work[state], work[slots.H] = 0.7, 1 / 1.49, h
    work[slots.STOP] = work[slots.NEXT] = 0.7 + h
    call("step", work)
    times, y = 0.7 + 0.4 * h, np.empty(8)
    for lane in range(8):
        call("observe", work[:, lane], times[lane:], y[lane:], 1)
    step = abs(work[state] - 1 / (1 + (0.7 + h) ** 2))
    inside = abs(y - 1 / (1 + times**2))
    # One step's error is one order above the method's.
    assert np.log2([step[3] / step[4], inside[4] / inside[5]]) == pytest.approx([6, 5], abs=0.45)


def test_robertson_matches_scipy():
    rates = {"a": "-0.04*a + 1e4*b*c", "b": "0.04*a - 1e4*b*c - 3e7*b^2", "c": "3e7*b^2"}
    times = np.logspace(-4, 9, 14)

    def f(t, y):
        fast, slow = 3e7 * y[1] ** 2, 0.04 * y[0] - 1e4 * y[1] * y[2]
        return [-slow, slow - fast, fast]

    expected = solve_ivp(f, (0, 1e9), [1, 0, 0], "Radau", times, rtol=1e-10, atol=1e-18).y
    assert_allclose(gs.simulate(system({"a": 1, "b": 0, "c": 0}, rates, times))[0], expected, 1e-4)


@pytest.mark.parametrize(
    "pulse",
    [
        None,
        "6000 if lag < t <= lag + 1/60 else 0",
        "6000 * (abs(t - lag - 1/120) < 1/120)",
        "6000 * (t > lag and mod(t - lag, 1000) < 1/60)",
    ],
)
def test_a_lagged_one_minute_infusion_is_never_stepped_over(pulse):
    doses = [] if pulse else [{"into": "A", "amount": 100, "time": "lag", "duration": 1 / 60}]
    study = system(
        {"A": 0}, {"A": f"({pulse or 0}) - 0.05 * A"}, [200], doses, parameters={"lag": 1}
    )
    lags = np.random.default_rng(0).uniform(0, 190, 40)
    peak = solve_ivp(lambda t, y: 6000 - 0.05 * y, (0, 1 / 60), [0], rtol=1e-11).y[0, -1]
    expected = peak * np.exp(-0.05 * (200 - lags - 1 / 60))
    assert_allclose(gs.simulate(study, {"lag": lags}).squeeze(), expected, 1e-4)


@pytest.mark.parametrize(("n", "links"), [(5, 2), (40, 3), (130, 5)])
def test_random_sparse_systems_match_the_matrix_exponential(n, links):
    rng = np.random.default_rng(n)
    matrix = np.zeros((n, n))
    for j in range(n):
        matrix[rng.choice(n, links), j] = 10 ** rng.uniform(-2, 3, links)
    np.fill_diagonal(matrix, 0)
    matrix -= np.diag(matrix.sum(axis=0) + 0.1)
    rates = {
        f"y{i}": " + ".join(f"{matrix[i, j]} * y{j}" for j in np.flatnonzero(matrix[i]))
        for i in range(n)
    }
    start, times = rng.uniform(0, 1, n), [0.01, 1, 10]
    y = gs.simulate(system(dict(zip(rates, start, strict=True)), rates, times))
    assert_allclose(y[0].T, [expm(matrix * t) @ start for t in times], 1e-4, 1e-11)


@pytest.mark.parametrize(("n", "links"), [(3, 1), (12, 3), (45, 20)])
def test_random_nonlinear_systems_match_scipy(n, links):
    """The largest is dense enough for its linear algebra to run from a table."""
    rng = np.random.default_rng(n)
    forms = ["{a}", "{a}", "{a} * {b}", "{a} / (0.3 + {a})", "{a} * (1 + sin(t))", "tanh({a})"]
    rates = {f"y{i}": f"-0.1 * y{i}" for i in range(n)}
    for source in list(rates) * links:
        target, other = rng.choice(list(rates), 2)
        flux = f"{10 ** rng.uniform(-1, 2) / links} * " + rng.choice(forms).format(
            a=source, b=other
        )
        rates[source] += f" - {flux}"
        rates[target] += f" + {flux}"
    f = eval(f"lambda t, {', '.join(rates)}: [{', '.join(rates.values())}]", vars(math).copy())
    start, times = rng.uniform(0, 1, n), [0.1, 1, 5]
    y = gs.simulate(system(dict(zip(rates, start, strict=True)), rates, times))
    expected = solve_ivp(
        lambda t, x: f(t, *x), (0, 5), start, "LSODA", times, rtol=1e-10, atol=1e-13
    )
    assert y.status == Status.OK
    assert_allclose(y[0], expected.y, 1e-4, 1e-10)


@pytest.mark.parametrize(
    ("rate", "f", "start"),
    [
        ("1 - sqrt(y)", lambda y: 1 - abs(y) ** 0.5, 0),
        ("2 - y**0.7", lambda y: 2 - abs(y) ** 0.7, 0),
        ("-sqrt(y)", lambda y: -(np.maximum(y, 0) ** 0.5), 1),
        (
            "1 - abs(y - 0.5) - min(y, 0.3) + max(y, 0.6) / 4",
            lambda y: 1 - abs(y - 0.5) - np.minimum(y, 0.3) + np.maximum(y, 0.6) / 4,
            0,
        ),
        (
            "exp(-y) - log(1 + y) + tanh(y) / 9",
            lambda y: np.exp(-y) - np.log1p(y) + np.tanh(y) / 9,
            0,
        ),
    ],
)
def test_kinks_and_infinite_slopes_need_no_fallback(rate, f, start):
    times = [0.5, 1.5, 3, 6]
    y = gs.simulate(system({"y": start}, {"y": rate}, times))
    expected = solve_ivp(
        lambda t, y: f(y), (0, 6), [start], "DOP853", times, rtol=1e-11, atol=1e-13
    ).y
    assert y.status == Status.OK
    assert_allclose(y[0], expected, 2e-4, 1e-8)


def test_a_dense_grid_is_interpolated_without_more_steps():
    times = np.linspace(0, 24, 2001)
    study = oral(outputs={"times": times})
    expected = 2.5 * 1.2 / (1.2 - 0.125) * (np.exp(-0.125 * times) - np.exp(-1.2 * times))
    assert_allclose(gs.simulate(study).squeeze(), expected, 1e-4, 1e-12)
    compiled = CompiledModel(study.model, study.doses, study.request(()))
    assert compiled.solve(np.empty((1, 0)), 1e-5, 1e-9).steps < 100


def test_a_value_at_a_dose_time_includes_the_dose():
    dose = {"into": "A", "amount": 1, "every": 0.1, "count": 8}
    y = gs.simulate(system({"A": 0}, {"A": 0}, [0, 0.3, 0.35, 0.7, 5], [dose]))
    assert_allclose(y.squeeze(), [1, 4, 4, 8, 8])


def test_overlapping_infusions_add_up():
    dose = {"into": "A", "amount": 6, "duration": 3, "every": 1, "count": 3}
    assert_allclose(
        gs.simulate(system({"A": 0}, {"A": 0}, [1, 2, 3, 9], [dose])).squeeze(), [2, 6, 12, 18]
    )


@pytest.mark.parametrize("unit", [1e-18, 1e12])
def test_default_accuracy_is_the_same_in_any_units(unit):
    y = gs.simulate(oral(doses=[{"into": "gut", "amount": 100 * unit}]))
    assert_allclose(y / unit, gs.simulate(oral(), rtol=1e-10), 2e-5)


def test_a_run_does_not_depend_on_its_neighbours():
    table = reference("acetaminophen_trajectory_parameters")
    together = gs.simulate("acetaminophen", table).values
    assert_array_equal(gs.simulate("acetaminophen", table[::-1]).values[::-1], together)
    assert_array_equal(gs.simulate("acetaminophen", table[5:6]).values[0], together[5])


def test_the_fallback_agrees_on_doses_and_metrics():
    doses = [{"into": "gut", "amount": 100, "every": 6, "count": 3, "duration": 0.5}]
    metrics = ["auc", "cmax", "tmax", "trough", {"metric": "time_above", "threshold": 3}]
    study = oral(doses=doses, outputs={"times": [0, 6, 7, 24], "metrics": metrics})
    compiled = CompiledModel(study.model, study.doses, study.request(["CL"]))
    fast, slow = (
        compiled.solve(np.array([[3.0], [6.0]]), 1e-7, 1e-10, fast=x).batch for x in (True, False)
    )
    assert_array_equal(slow.status, Status.OK_BY_FALLBACK)
    assert_allclose(slow.values, fast.values, 1e-5)


def test_a_failed_run_is_nan_and_spares_the_others():
    study = system({"y": 1}, {"y": "k * y**2"}, [2], parameters={"k": 0.1})
    y = gs.simulate(study, pd.DataFrame({"k": [0.1, 1, 0.25]})).squeeze()
    assert_allclose(y, [1.25, np.nan, 2], 1e-4)
    assert (y.status >= Status.STEP_LIMIT).values.tolist() == [False, True, False]


def test_a_negative_sampled_lag_fails_that_run():
    keys = oral_keys(doses=[{"into": "gut", "amount": 1, "time": "ka - 1"}])
    assert gs.simulate(gs.Study(**keys), {"ka": [0.5, 2]}).status.values.tolist() == [
        Status.INVALID_DOSE,
        1,
    ]


def test_vector_functions_match_numpy():
    x, n = np.geomspace(1e-30, 300, 50), np.linspace(-3, 3, 50)
    # With nothing changing, each state's integral over one hour is its rate.
    states = {"s": "x0", "e": 0, "l": 0, "p": 0}
    rates = {"s": "0 * e", "e": "exp(s) + exp(-s)", "l": "log(s)", "p": "s ** n"}
    y = gs.simulate(system(states, rates, [1], parameters={"x0": 1, "n": 1}), {"x0": x, "n": n})
    assert_allclose(y[:, 1:, 0].T, [2 * np.cosh(x), np.log(x), x**n], 1e-12)


@pytest.mark.parametrize("when", [0, 0.7])
def test_an_event_sees_the_current_value_of_what_a_rate_also_uses(when):
    events = [{"when": f"t >= {when}", "set": {"B": "flux"}}]
    keys = {"parameters": {"k": 1}, "definitions": {"flux": "A * A"}, "events": events}
    study, k = system({"A": 2, "B": 0}, {"A": "-k * flux", "B": 0}, [1], **keys), np.arange(1, 20)
    assert_allclose(gs.simulate(study, {"k": k})[:, 1, 0], (0.5 + k * when) ** -2, 1e-4)


@pytest.mark.parametrize("rate", ["A / (Km + A)", "A**2 / (Km**2 + A**2)"])
@pytest.mark.parametrize("rtol", [1e-3, None])
def test_saturated_elimination_stops_when_the_drug_runs_out(rate, rtol):
    study = system({"A": 10}, {"A": f"-V * {rate}"}, [2, 40], parameters={"Km": 1, "V": 1})
    table = {"Km": np.geomspace(1e-9, 1e-4, 200), "V": np.linspace(0.5, 2, 200)}
    y = gs.simulate(study, table, rtol=rtol).squeeze()
    assert_allclose(y[:, 0], 10 - 2 * table["V"], 1e-3)
    assert_allclose(y[:, 1], 0, atol=1e-8)


def test_a_state_in_a_denominator_may_still_change_sign():
    # x follows cos(t), and y is the integral of 1 / (2 + x).
    rates = {"x": "v", "v": "-x", "y": "1 / (2 + x)"}
    y = gs.simulate(system({"x": 1, "v": 0, "y": 0}, rates, [20 * np.pi]))
    assert y.status == Status.OK
    assert_allclose(y[0, 2], 20 * np.pi / 3**0.5, 1e-4)


def test_a_later_dose_leaves_earlier_outputs_exactly_as_they_are():
    doses = [{"into": "A", "amount": 1, "time": "lag"}]
    rates = {"A": "-0.1 * A", "B": "0.1 * A - 0.05 * B"}
    study = system({"A": 1, "B": 0}, rates, [1, 2, 8], doses, parameters={"lag": 4})
    assert not np.ptp(gs.simulate(study, {"lag": np.linspace(4, 7, 20)}).values[..., :2], 0).any()


def test_a_nominal_run_that_starts_at_infinity_spoils_no_tolerance():
    study = gs.Study(
        model={"parameters": {"V": 0}, "states": {"A": "1e-15 / V"}, "rates": {"A": "-A"}},
        parameters={"V": {"distribution": "uniform", "low": 0.5, "high": 1.5}},
        outputs={"times": [10]},
    )
    assert_allclose(gs.simulate(study, {"V": [1]}), 1e-15 * np.exp(-10), 1e-4)
