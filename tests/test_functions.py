"""Models that are Python functions, or that run outside gsadist."""

import os
import time

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support import UNIT, fingerprint

import gsadist as gs

PRIORS = {"a": UNIT, "b": UNIT}


@pytest.mark.parametrize(
    "model",
    [
        lambda a, b, weight=2: a + weight * b,
        lambda a, b, n=2: a + sum(b for _ in range(n)),
        lambda x: x[0] + 2 * x["b"],
        lambda **p: {"only": p["a"] + 2 * p["b"]},
        {"python": lambda a, b, weight: a + weight * b, "vectorized": True, "set": {"weight": 2}},
        {"python": lambda x: x[:, 0] + 2 * x["b"], "vectorized": True},
    ],
)
def test_each_way_to_write_a_function(run, model):
    assert_allclose(
        run(gs.Study(model=model, parameters=PRIORS), samples=512).table().total,
        [0.2, 0.8],
        atol=0.01,
    )


@pytest.mark.parametrize("vectorized", [False, True])
def test_time_resolved_functions(run, vectorized):
    def model(t, a, b):
        return {"rising": a + t * b, "falling": a - t}

    study = gs.Study(
        model={"python": model, "vectorized": vectorized},
        parameters=PRIORS,
        outputs={"times": [0, 1, 2]},
    )
    assert_allclose(gs.simulate(study, {"a": [1, 2]})[1], [[2, 2.5, 3], [2, 1, 0]])
    total = run(study, samples=512).indices().total.sel(parameter="a")
    assert_allclose(total, [[1, 0.5, 0.2], [1, 1, 1]], atol=0.01)


@pytest.mark.parametrize("vectorized", [False, True])
@pytest.mark.parametrize(
    ("mishap", "status"),
    [
        (lambda: 1 / 0, "exception"),
        (lambda: time.sleep(60), "timed_out"),
        (lambda: os._exit(3), "crashed"),
    ],
)
def test_mishaps_fail_single_runs_with_a_reason(run, mishap, status, vectorized):
    plain = gs.Study(model=lambda a, b: a, parameters=PRIORS)
    a, b = run(plain, samples=2).outputs.a_inputs.values[1].tolist()
    target = a, b

    def model(a, b):
        print("A function may print.", end="\r")
        if np.any((a == target[0]) & (b == target[1])):
            mishap()
        return a + 2 * b

    study = gs.Study(
        model={"python": model, "timeout": 0.5, "vectorized": vectorized}, parameters=PRIORS
    )
    state = run(study, samples=8, accept_failures=True).status()
    assert state["statuses"] == {"ok": 31, status: 1}
    assert state["failure_examples"] == ["ZeroDivisionError: division by zero"] * (
        status == "exception"
    )


def test_a_wrong_shape_is_named(run):
    study = gs.Study(model=lambda a, b: [a, b], parameters=PRIORS, outputs={"times": [1, 2, 3]})
    with pytest.raises(gs.InputError, match=r"expected shape \(3,\), got \(2,\)"):
        run(study)


def unpacks_rows(x):
    a, b = x
    return a + 2 * b


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"python": unpacks_rows, "vectorized": True}, "too many values to unpack"),
        (lambda a, b: a + 0.1 * np.random.normal(), "different results for the same"),
        ({"python": lambda a, b: time.sleep(60), "timeout": 0.2}, "did not return in time"),
        (lambda a, b: a.nope, r"AttributeError.*line"),
    ],
)
def test_a_function_that_cannot_be_analysed_is_refused(run, model, message):
    with pytest.raises(gs.InputError, match=message):
        run(gs.Study(model=model, parameters=PRIORS))


def test_an_edited_function_or_helper_is_another_study(run, tmp_path):
    source = "WEIGHT = 2\nopen(__file__ + '.ran', 'w').close()\n"
    source += "def f(a, b):\n    return a + WEIGHT * b\n"
    (tmp_path / "study.toml").write_text('model.python = "mine.py:f"\nparameters = "priors.csv"\n')
    (tmp_path / "priors.csv").write_text(
        "name,distribution,low,high\na,uniform,0,1\nb,uniform,0,1\n"
    )
    (tmp_path / "mine.py").write_text(source)
    run(tmp_path / "study.toml", "s", samples=16)
    (tmp_path / "mine.py.ran").unlink()
    assert len(gs.open_results(tmp_path / "s.zarr").table(estimator="jansen")) == 2
    assert not (tmp_path / "mine.py.ran").exists()
    before = fingerprint(tmp_path / "s.zarr")
    for old, new, message in (
        ("a + W", "a - W", "another study"),
        ("= 2", "= 2.001", "no longer gives"),
    ):
        (tmp_path / "mine.py").write_text(source.replace(old, new))
        with pytest.raises(gs.InputError, match=message):
            run(tmp_path / "study.toml", "s", samples=32)
    assert fingerprint(tmp_path / "s.zarr") == before


def outside(**analysis):
    outputs = {"compounds": ["drug"], "times": [1, 2]}
    return gs.Study(
        model={"outside": "my simulator"}, parameters=PRIORS, outputs=outputs, analysis=analysis
    )


def simulator(rows):
    parts = [
        pd.DataFrame({"run": rows.run, "time": t, "drug": rows.a + t * rows.b}) for t in (0, 1, 2)
    ]
    return pd.concat(parts).sample(frac=1, random_state=0)


@pytest.mark.parametrize("method", ["sobol", "owen", "morris", "efast", "shapley"])
def test_outside_runs_join_on_their_ids_in_any_order(run, tmp_path, method):
    study, store = outside(method=method, samples=256), tmp_path / "outside.zarr"
    rows = gs.design(study, store).sample(frac=1, random_state=1)
    gs.ingest(store, simulator(rows[:300]))
    assert set(gs.design(study, store).run) == set(rows.run[300:])
    tidy = simulator(rows[200:]).melt(["run", "time"], var_name="Compound")
    tidy.to_csv(tmp_path / "rest.csv", sep=";", decimal=",", index=False)
    own = run(study.replace(model={"outputs": {"drug": "a + t * b"}}))
    pd.testing.assert_frame_equal(
        gs.ingest(store, tmp_path / "rest.csv").table(), own.table(), atol=1e-6
    )


def test_dropped_outside_runs_are_missing_until_declared_failed(tmp_path):
    store = tmp_path / "outside.zarr"
    returned = simulator(gs.design(outside(samples=512), store))
    assert gs.ingest(store, returned[returned.run != 1001]).samples == 250
    results = gs.ingest(store, finish=True)
    assert results.status()["statuses"] == {"ok": 2047, "not_returned": 1}
    assert_allclose(results.table().total, [0.5, 0.2, 0.5, 0.8], atol=0.02)
    before = fingerprint(store)
    for table, message in [
        (returned.assign(drug=0), "already stored with other values"),
        (returned.assign(a=7), "came back with a = 7"),
        (returned.assign(run=returned.run + 5), "there is no run"),
        (returned[returned.time < 2], "lacks drug at t = 2"),
    ]:
        with pytest.raises(gs.InputError, match=message):
            gs.ingest(store, table)
    assert fingerprint(store) == before
