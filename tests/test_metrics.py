import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import oral, oral_keys

import gsadist as gs
from gsadist.solver.compiled import CompiledModel

ALL = ("auc", "cmax", "tmax", "cmin", "trough")


def metrics(start, end, threshold):
    window = {"start": start, "end": end}
    above = {"metric": "time_above", "threshold": threshold} | window
    return [{"metric": name} | window for name in ALL] + [above]


def measured(curve, start, end, threshold):
    """The same metrics from a closed form on a very fine grid."""
    t = np.linspace(start, end, 480_001)
    c = curve(t)
    above = (c[1:] + c[:-1] > 2 * threshold).mean() * (end - start)
    return [np.trapezoid(c, t), c.max(), t[c.argmax()], c.min(), c[-1], above]


def bateman(t, ka=1.2, ke=0.125):
    t = np.maximum(t, 0)
    return 2.5 * ka / (ka - ke) * (np.exp(-ke * t) - np.exp(-ka * t))


@pytest.mark.parametrize("times", [[48], np.linspace(0, 48, 97)])
@pytest.mark.parametrize("window", [(0, 48), (24, 36), (30.5, 40)])
def test_repeated_oral_doses_whatever_the_grid(times, window):
    doses = [{"into": "gut", "amount": 100, "every": 12, "count": 4}]
    study = oral(doses=doses, outputs={"times": times, "metrics": metrics(*window, 1.5)})
    expected = measured(lambda t: sum(bateman(t - 12 * i) for i in range(4)), *window, 1.5)
    assert_allclose(gs.simulate(study, metrics=True).squeeze(), expected, 1e-4, 1e-9)


@pytest.mark.parametrize("route", ["gut", "central"])
def test_two_compartments_under_repeated_doses(route):
    matrix = np.array([[-1.5, 0, 0], [1.5, -0.7, 0.2], [0, 0.5, -0.2]])
    roots, vectors = np.linalg.eig(matrix)
    weights = vectors[1] * np.linalg.solve(vectors, np.eye(3)[int(route == "central")])

    def infused(t):
        return (weights * np.expm1(roots * np.maximum(t, 0)[:, None]) / roots).sum(axis=1)

    def curve(t):
        return sum(5 * (infused(t - 8 * i) - infused(t - 8 * i - 2)) for i in range(3))

    rates = {
        "gut": "-1.5*gut",
        "central": "1.5*gut - 0.7*central + 0.2*deep",
        "deep": "0.5*central - 0.2*deep",
    }
    study = gs.Study(
        model={"states": dict.fromkeys(rates, 0), "rates": rates},
        doses=[{"into": route, "amount": 10, "duration": 2, "every": 8, "count": 3}],
        outputs={"compounds": "central", "metrics": metrics(4, 28, 4)},
    )
    assert_allclose(gs.simulate(study).squeeze(), measured(curve, 4, 28, 4), 1e-4)


def test_a_lag_that_varies_by_sample():
    keys = oral_keys(doses=[{"into": "gut", "amount": 100, "time": "lag"}])
    keys["model"]["parameters"]["lag"] = 0
    study = gs.Study(**keys | {"outputs": {"metrics": metrics(0, 24, 1)}})
    lags = [0, 0.37, 5]
    expected = [measured(lambda t, lag=lag: bateman(t - lag), 0, 24, 1) for lag in lags]
    assert_allclose(gs.simulate(study, {"lag": lags}).squeeze(), expected, 1e-4, 1e-9)


def test_a_thousand_doses_reach_the_steady_state():
    doses = [{"into": "central", "amount": 100, "every": 12, "count": 1000}]
    study = oral(doses=doses, outputs={"metrics": metrics(11976, 11988, 1)})
    peak = 2.5 / (1 - np.exp(-1.5))
    expected = [20, peak, 11976, peak - 2.5, peak - 2.5, 8 * np.log(peak)]
    assert_allclose(gs.simulate(study).squeeze(), expected, 1e-4)


def test_scenarios_share_samples_and_screening_spans_their_ratios(run):
    keys = oral_keys(
        scenarios={"control": {}, "inhibited": {"set": {"inhibitor": 1}}},
        outputs={"metrics": [{"metric": "auc", "end": 2000}], "ratios": "inhibited / control"},
    )
    keys["model"]["parameters"] |= {"inhibitor": 0, "ke": "CL * (1 - inhibitor * fm) / V"}
    keys["parameters"]["fm"] = {"distribution": "uniform", "low": 0.1, "high": 0.2}
    results = run(gs.Study(**keys), samples=512)
    auc, x = results.outputs.metric_a.squeeze().values, results.outputs.a_inputs.values
    assert_allclose(auc.T, [100 / x[:, 0], 100 / x[:, 0] / (1 - x[:, 3])], 1e-3)
    ratio = results.indices().metric_total.sel(scenario="inhibited/control").squeeze()
    assert_allclose(ratio, [0, 0, 0, 1], atol=0.01)
    assert results.screening().loc["fm", ["verdict", "scenario"]].tolist() == [
        "influential",
        "inhibited/control",
    ]


def test_the_logarithm_spares_times(run):
    outputs = {"times": [24], "metrics": ["cmax", "tmax"], "transform": "log"}
    results = run(oral(outputs=outputs), samples=128)
    raw = results.outputs.metric_a.squeeze().values
    assert_allclose(
        results.indices().metric_mean.squeeze(), [np.log(raw[:, 0]).mean(), raw[:, 1].mean()]
    )


@pytest.mark.parametrize("seed", range(3))
def test_runs_that_share_steps_keep_their_own_metrics(seed):
    rng = np.random.default_rng(seed)
    start, end, threshold = rng.uniform([0, 15, 0.5], [3, 24, 1.5])
    keys = oral_keys(
        doses=[{"into": "gut", "amount": 100, "time": "lag", "every": 9, "count": 2}],
        outputs={"metrics": metrics(start, end, threshold)},
    )
    keys["model"]["parameters"]["lag"] = 0
    study, (ka, lag) = gs.Study(**keys), rng.uniform([0.3, 0], [5, 4], (19, 2)).T
    lag[[2, 8]] = -1
    together = gs.simulate(study, {"ka": ka, "lag": lag}).values[:, 0]
    assert np.isnan(together[lag < 0]).all()
    for k, late, found in zip(ka[lag > 0], lag[lag > 0], together[lag > 0], strict=True):
        assert (gs.simulate(study, {"ka": k, "lag": late}).values == found).all()

        def curve(t, k=k, late=late):
            return bateman(t - late, k) + bateman(t - late - 9, k)

        assert_allclose(found, measured(curve, start, end, threshold), 2e-4, 1e-4)


@pytest.mark.parametrize("fast", [True, False])
def test_an_output_that_switches_on_a_state_never_overshoots(fast):
    outputs = {"jump": "1 if A > 1 else 0", "kink": "min(A, 1)", "stairs": "floor(A + 0.5)"}
    study = gs.Study(
        model={"states": {"A": 2}, "rates": {"A": "-0.1 * A"}, "outputs": outputs},
        outputs={"metrics": metrics(0, 20, 1)},
    )
    compiled = CompiledModel(study.model, study.doses, study.request([]))
    (found,) = compiled.solve(np.empty((1, 0)), 1e-6, 1e-9, fast=fast).batch.values
    assert found[:, 1].tolist() == [1, 1, 2]
    # Each begins on a plateau, whose end is Tmax.
    assert_allclose(found[:, 2], 10 * np.log([2, 2, 2 / 1.5]), 2e-3)
    assert_allclose(found[:, 3], [0, 2 / np.e**2, 0], 1e-5)
    assert_allclose(found[:, 5], [0, 0, 10 * np.log(2 / 1.5)], 1e-3)


def test_a_threshold_just_below_the_peak():
    above = {"metric": "time_above", "threshold": 1, "end": 100}
    study = gs.Study(
        model={"outputs": {"y": "1 + 1e-6 - (t - 50)**2"}}, outputs={"metrics": [above]}
    )
    assert_allclose(gs.simulate(study), 0.002, 1e-3)
