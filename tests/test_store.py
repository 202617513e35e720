import json
import warnings
from pathlib import Path

import dask
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from support import fingerprint, formula, oral, oral_keys

import gsadist as gs
from gsadist.analysis.reduction import indices_graph

METRICS = {"times": [1, 8], "metrics": ["auc"]}


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 4
    path.write_bytes(data)


@pytest.mark.parametrize("method", ["sobol", "morris", "shapley"])
def test_results_ignore_workers_chunks_and_extension(run, tmp_path, method):
    study = oral(outputs=METRICS, correlations=[{"between": ["CL", "V"], "rho": 0.5}])
    whole = gs.run(study, tmp_path / "whole.zarr", workers=1, samples=300, method=method)
    for samples in (50, 129, 300):
        grown = run(study, "grown", chunk=37, samples=samples, method=method)
    xr.testing.assert_equal(grown.outputs, whole.outputs)
    xr.testing.assert_allclose(grown.indices(), whole.indices(), rtol=1e-9, atol=1e-12)
    assert grown.store.attributes["solved"] == whole.store.attributes["solved"]


def test_many_times_are_reduced_in_slabs(run, monkeypatch):
    study = oral(
        outputs={"times": np.arange(1, 12), "metrics": ["auc", "cmax"], "transform": "log"}
    )
    whole = run(study, samples=200)
    monkeypatch.setattr("gsadist.execution.contents._SLAB_INDICES", 12)
    split = run(study, samples=200)
    assert len(split.store.slabs()) == 4
    xr.testing.assert_allclose(split.indices(), whole.indices())


def test_opening_and_building_indices_computes_nothing(run):
    def refuse(*args, **kwargs):
        raise AssertionError("computed")

    path = run(oral(), samples=64).store.location.url
    with dask.config.set(scheduler=refuse):
        results = gs.open_results(path)
        lazy = [
            results.outputs,
            results.indices(),
            results.indices(samples=32),
            results.screen(0.1),
        ]
    assert all(dask.is_dask_collection(dataset) for dataset in lazy)
    assert lazy[1].total.dims == ("parameter", "compound", "time")
    assert (
        lazy[3].verdict.values.tolist()
        == results.screening(0.1).verdict[["CL", "V", "ka"]].tolist()
    )


def test_plain_xarray_opens_a_store_without_warnings(run):
    results = run(oral(outputs=METRICS), samples=64)
    with warnings.catch_warnings(action="error"):
        tree = xr.open_datatree(results.store.location.url).load()
    assert tree.outputs.ab.dims == ("sample", "parameter", "compound", "time")
    assert tree.outputs.metric_a.dims == ("sample", "compound", "metric")
    assert (tree.outputs.ab_status == 1).all()
    assert_allclose(tree.indices.total, results.indices().total)
    assert json.loads(tree.attrs["study"])["model"]["rates"]["gut"] == "-ka * gut"
    again = gs.simulate(results.study, tree.outputs.a_inputs.to_pandas())
    assert_allclose(tree.outputs.a, again, 1e-3)


def test_fewer_samples_and_other_settings_reuse_the_runs(run):
    first = run(oral(), "s", samples=256)
    outputs = oral_keys()["outputs"] | {"transform": "log"}
    second = run(oral(outputs=outputs), "s", samples=128, method="jansen", cutoff=0.2)
    assert second.store.attributes["solved"] == first.store.attributes["solved"]
    assert (second.samples, gs.open_results(second.store.location.url).samples) == (128, 256)
    xr.testing.assert_allclose(
        second.indices(), first.indices(samples=128, transform="log", estimator="jansen")
    )


@pytest.mark.parametrize(
    ("change", "part"),
    [
        ({"doses": [{"into": "gut", "amount": 99}]}, "doses"),
        ({"outputs": {"times": [1]}}, "outputs"),
        ({"analysis": {"seed": 1}}, "design"),
        ({"analysis": {"method": "owen"}}, "design"),
        ({"correlations": [{"between": ["CL", "V"], "rho": 0.2}]}, "correlations"),
        ({"model": oral_keys()["model"] | {"set": {"ke": 0.1}}}, "model"),
        ({"solver": {"rtol": 1e-8}}, "frozen"),
    ],
)
def test_another_study_is_refused_and_changes_nothing(run, tmp_path, change, part):
    run(oral(), "s", samples=16)
    before = fingerprint(tmp_path)
    with pytest.raises(gs.InputError, match=part):
        run(oral(**change), "s", samples=32)
    assert fingerprint(tmp_path) == before


def test_a_folder_of_other_things_is_left_alone(run, tmp_path):
    (tmp_path / "mine.zarr").mkdir()
    (tmp_path / "mine.zarr" / "notes.txt").write_text("precious")
    with pytest.raises(gs.InputError, match="not a gsadist store"):
        run("ishigami", "mine")
    assert len(fingerprint(tmp_path)) == 1


def test_a_study_that_cannot_run_leaves_no_store(run, tmp_path):
    with pytest.raises(gs.InputError, match="trial runs failed"):
        run(formula("log(-x1)"))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("harm", [flip, lambda path: path.unlink()])
@pytest.mark.parametrize(
    "file", ["outputs/ab/c.1.0.0.0", "outputs/a_status/c.2", "pilot/reference/c.0.0.0.0"]
)
def test_damage_is_an_error_and_is_repaired(run, client, tmp_path, harm, file):
    path = tmp_path / "s.zarr"
    expected = run(oral(), "s", samples=256, chunk=64).table(estimator="jansen")
    harm(path / file)
    from gsadist.analysis import reading
    from gsadist.execution.store import Handle

    Handle.open.cache_clear(), reading._prepare.cache_clear()
    before = fingerprint(path)
    with pytest.raises(gs.InputError, match="damaged"):
        gs.open_results(path).table(estimator="jansen")
    assert len(gs.verify(path, client=client)) == 1
    assert fingerprint(path) == before
    gs.verify(path, repair=True, client=client)
    assert gs.verify(path, client=client) == []
    assert gs.open_results(path).table(estimator="jansen").equals(expected)


def test_a_run_repairs_what_it_finds_damaged(run, tmp_path):
    run(oral(), "s", samples=128, chunk=32)
    flip(tmp_path / "s.zarr/outputs/ab/c.0.0.0.0")
    (tmp_path / "s.zarr/outputs/b/c.3.0.0").unlink()
    xr.testing.assert_equal(run(oral(), "s", samples=256).outputs, run(oral(), samples=256).outputs)


def test_damaged_saved_indices_are_computed_afresh(run, tmp_path):
    expected = run(oral(), "s", samples=64).table()
    (tmp_path / "s.zarr/indices/total/c.0.0.0").unlink()
    assert_allclose(
        gs.open_results(tmp_path / "s.zarr").indices().total.values.ravel(), expected.total
    )


def test_an_edited_root_is_damage(run, tmp_path):
    run(oral(), "s", samples=16)
    root = tmp_path / "s.zarr/zarr.json"
    root.write_text(root.read_text().replace("-ka * gut", "-ke * gut"))
    with pytest.raises(gs.InputError, match="checksum"):
        gs.open_results(tmp_path / "s.zarr")


def test_doubling_stops_at_convergence_or_warns(run):
    results = run("ishigami")
    widths = results.convergence().width
    assert widths.iloc[-1] < 0.1 <= widths.iloc[-2]
    with pytest.warns(gs.ConvergenceWarning, match="of x. on y"):
        assert not run("ishigami", max_samples=300).converged


def test_a_budget_of_runs_leaves_a_store_that_says_what_it_has(run):
    with pytest.warns(gs.ConvergenceWarning, match="budget"):
        part = run(oral(), "s", samples=512, chunk=64, max_runs=1000)
    assert (part.status()["state"], part.samples, part.status()["runs"]) == (
        "unfinished",
        200,
        1000,
    )
    assert "samples 0 to 199 of 512" in " ".join(part.notes())
    assert run(oral(), "s", samples=512).store.attributes["solved"] == 2560


def test_efast_and_its_redrawn_curves_ignore_chunks_and_extension(run):
    study = formula("nan if x1 > 0.997 else x1 + x2", analysis={"method": "efast", "samples": 65})
    whole = run(study, replicates=7, chunk=1)
    for replicates in (2, 7):
        grown = run(study, "grown", replicates=replicates, chunk=3)
    assert whole.status()["statuses"]["ok_when_redrawn"] > 0
    xr.testing.assert_equal(grown.outputs, whole.outputs)
    xr.testing.assert_allclose(grown.indices(), whole.indices())


@pytest.mark.parametrize("method", ["sobol", "morris", "efast"])
def test_sums_made_while_solving_are_those_of_the_store(run, method):
    study = oral(outputs={"times": [1, 8], "metrics": ["auc", "tmax"], "transform": "log"})
    results = run(study, method=method, samples=300, chunk=2 if method == "efast" else 64)
    reread = indices_graph(results.reading()).compute().arrays
    for name, values in results.computed()[1].arrays.items():
        np.testing.assert_array_equal(values, reread[name])


def test_a_run_leaves_the_users_warnings_on(run):
    run(oral(), samples=64)  # Libraries add filters as they are imported.
    before = list(warnings.filters)
    for _ in range(5):
        run(oral(), samples=256, chunk=16)
    assert warnings.filters == before


def test_a_store_with_one_sample_is_repaired(run, client):
    with pytest.warns(gs.ConvergenceWarning):
        path = Path(run("ishigami", samples=256, max_runs=7).store.location.path)
    next(path.glob("outputs/compound/c*")).unlink()
    assert gs.verify(path, repair=True, client=client) == ["labels"]
    assert not gs.verify(path, client=client)


@pytest.mark.filterwarnings("error:Sending large graph")
def test_sums_of_many_outputs_stay_out_of_the_graph(run):
    study = oral(outputs={"times": np.linspace(0.1, 4, 1000)})
    assert run(study, method="jansen", samples=1000).screening().verdict.V == "influential"
