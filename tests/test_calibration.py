import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats
from support import oral, oral_keys

import gsadist as gs
from gsadist.calibration.observations import read_observations
from gsadist.calibration.pooled import Pooled
from gsadist.calibration.population import Population
from gsadist.calibration.problem import Problem
from gsadist.workflow.starter import init

STANDARD = {"distribution": "lognormal", "median": 1, "sdlog": 1}
#: A residual variance of 0.25, as good as known.
KNOWN = [0.24999, 0.25001]


@pytest.fixture
def calibrate(client, tmp_path):
    def calibrate(study, data, store="fit", **options):
        return gs.calibrate(study, data, tmp_path / f"{store}.zarr", client=client, **options)

    return calibrate


def assert_moments(draws, mean, sd):
    assert_allclose(draws.mean(("chain", "draw")).values / sd, mean / sd, atol=0.12)
    assert_allclose(draws.std(("chain", "draw")), sd, rtol=0.1)


def test_pooled_recovers_a_conjugate_posterior_with_a_correlated_prior(calibrate):
    study = gs.Study(
        model={"outputs": {"y": "a * b**t"}},
        outputs={"times": [1]},
        parameters={"a": STANDARD, "b": STANDARD},
        correlations=[{"between": ["a", "b"], "rho": 0.8}],
        calibration={"residual_variance": KNOWN},
    )
    data = pd.DataFrame({"time": [0, 0.2, 0.5], "value": [3, 2, 4]})
    design = np.column_stack([np.ones(3), data.time])
    covariance = np.linalg.inv(np.linalg.inv([[1, 0.8], [0.8, 1]]) + design.T @ design / 0.25)
    fit = calibrate(study, data)
    assert fit.converged
    assert fit.posterior.typical.dims == ("chain", "draw", "parameter")
    assert_moments(
        np.log(fit.posterior.typical),
        covariance @ design.T @ np.log(data.value) / 0.25,
        np.diag(covariance) ** 0.5,
    )


def test_censored_values_and_failed_solves_shape_the_posterior_exactly(calibrate):
    model = {"outputs": {"y": "a if a > 0.3 else nan"}}
    study = gs.Study(
        model=model, parameters={"a": STANDARD}, calibration={"residual_variance": KNOWN}
    )
    fit = calibrate(study, pd.DataFrame({"value": ["<0.5", "<0.5", "0.8", "", "NA"]}))
    x = np.linspace(np.log(0.3), 4, 2001)
    weight = (
        stats.norm.pdf(x)
        * stats.norm.cdf(np.log(0.5), x, 0.5) ** 2
        * stats.norm.pdf(np.log(0.8), x, 0.5)
    )
    mean = np.average(x, weights=weight)
    assert_moments(
        np.log(fit.posterior.typical), mean, np.average((x - mean) ** 2, weights=weight) ** 0.5
    )
    assert fit.status()["failed_solves"] > 0


def test_population_recovers_a_posterior_whose_truncation_matters(calibrate):
    # Only the product a · b is seen, which makes a ridge, and the data press on the upper bounds.
    bounded = STANDARD | {"low": np.exp(-1), "high": np.exp(0.5)}
    study = gs.Study(
        model={"outputs": {"y": "a * b"}},
        parameters={"a": bounded, "b": STANDARD},
        calibration={"level": "population", "residual_variance": KNOWN},
    )
    logs = np.array([0.9, 1.6, 1.2, 0.4, 1.4])
    fit = calibrate(
        study, pd.DataFrame({"group": list("abcde"), "value": np.exp(logs)}), draws=2000
    )

    # Importance sampling from the prior, with each group's values integrated out on a grid.
    rng, n = np.random.default_rng(0), 60_000
    typical = np.array(
        [stats.truncnorm.rvs(-1, 0.5, size=n, random_state=rng), rng.standard_normal(n)]
    )
    variance = stats.invgamma.rvs(2.25, scale=0.3125, size=(2, n), random_state=rng)
    grid = np.linspace(-1, 0.5, 61)[:-1, None] + 0.0125
    a = stats.norm.pdf(grid, typical[0], variance[0] ** 0.5)
    a /= a.sum(axis=0)
    weight = np.prod(
        [
            (a * stats.norm.pdf(y, grid + typical[1], (variance[1] + 0.25) ** 0.5)).sum(axis=0)
            for y in logs
        ],
        0,
    )
    for name, exact in (("typical", typical), ("between_variance", np.log(variance))):
        mean = np.average(exact, 1, weight)
        sd = np.average((exact - mean[:, None]) ** 2, 1, weight) ** 0.5
        assert_moments(np.log(fit.posterior[name]), mean, sd)


@pytest.mark.parametrize("kind", [Pooled, Population])
def test_simulation_based_calibration_on_a_small_pk_model(kind):
    keys = oral_keys(calibration={"residual_variance": [0.01, 0.1], "warmup": 50})
    study, rng, ranks = gs.Study(**keys), np.random.default_rng(1), []
    table = pd.DataFrame({"group": np.repeat(list("abc"), 3), "time": [1, 4, 12] * 3, "value": 1})
    sampler = kind(Problem(study, read_observations(table, study), ["CL", "V"]))
    problem = sampler.problem
    for _ in range(30):
        if kind is Population:
            scores, log_variance, groups = sampler.hierarchy.draw(rng, 1, 3)
            values = np.exp(
                sampler.hierarchy.group_values(
                    sampler.hierarchy.spread(scores, log_variance), groups
                )
            )
            truth = problem.values(scores)[0]
        else:
            values = sampler.from_prior(rng, 1)
            truth = values[0, 0]
        variance = problem.residual_variances(rng.standard_normal())
        problem.logs = problem.predict(values)[0][0] + variance**0.5 * rng.standard_normal(9)
        state = {}
        for number in range(sampler.warmup_rounds + 1):
            state, draws = sampler.advance(state, rng, number)
        both = np.concatenate([draws["typical"], draws["residual_variance"]], axis=-1).reshape(
            -1, 3
        )
        ranks.append((both < [*truth, variance]).mean(axis=0))
    assert stats.kstest(ranks, "uniform").pvalue.min() > 0.01
    assert np.std(ranks) == pytest.approx(12**-0.5, abs=0.045)


@pytest.fixture(scope="module")
def observed():
    times = [0.5, 1, 2, 4, 8, 12, 24]
    values = gs.simulate(oral(), {"CL": 6, "V": 35, "ka": 1}).values.ravel()
    noise = np.exp(0.05 * np.random.default_rng(0).standard_normal(14))
    return pd.DataFrame(
        {"group": np.repeat(["a", "b"], 7), "time": times * 2, "value": np.tile(values, 2) * noise}
    )


@pytest.mark.parametrize("level", ["pooled", "population"])
def test_an_interrupted_calibration_resumes_to_the_same_draws(calibrate, observed, tmp_path, level):
    options = {"level": level, "warmup": 100, "draws": 100}
    whole = gs.calibrate(oral(), observed, tmp_path / "whole.zarr", workers=1, **options)
    with pytest.warns(gs.ConvergenceWarning):
        calibrate(oral(), observed, max_seconds=0.3, **options)
    calibrate(oral(), observed, **options | {"draws": 50})
    xr.testing.assert_equal(calibrate(oral(), observed, **options).posterior, whole.posterior)
    xr.testing.assert_equal(
        xr.open_datatree(tmp_path / "fit.zarr").posterior.typical, whole.posterior.typical
    )
    with pytest.raises(gs.InputError, match="differs in its data"):
        calibrate(oral(), observed[1:], **options)


def test_from_screening_to_a_fit_and_back_to_a_study(run, calibrate, observed, tmp_path):
    study = oral(
        parameters=oral().parameters
        | {"ka": {"distribution": "uniform", "low": 0.999, "high": 1.001}}
    )
    study = study.replace(model=oral_keys()["model"] | {"set": {"ka": 1}})
    fit = calibrate(study, observed, screened=run(study))
    assert fit.parameters == ["CL", "V"]
    assert_allclose(fit.summary()["mean"][:2], [6, 35], 0.04)
    assert fit.goodness().r2.min() > 0.99
    table = fit.predictions()
    assert table.value.between(table.new_low, table.new_high).mean() > 0.9
    worse = calibrate(study, observed, "worse", parameters=["CL"])
    assert gs.compare_fits([fit, worse]).log_likelihood.diff().iloc[1] < -3
    posterior = gs.load_study(init(str(tmp_path / "fit.zarr"), tmp_path / "posterior.toml"))
    assert posterior.identity == fit.as_study().identity
    inputs = run(posterior, samples=1024).outputs.a_inputs
    assert_allclose(inputs.std("sample"), fit.summary().sd[:2], 0.05)


def test_nonmem_doses_and_covariates_give_each_subject_its_own_prediction(tmp_path):
    (tmp_path / "data.csv").write_text(
        "ID,TIME,DV,AMT,EVID,MDV,CMT,RATE,II,ADDL,V\n"
        "1,0,3,.,0,0,2,.,.,.,20\n1,0,.,100,1,1,2,0,12,1,20\n1,12,1,.,0,0,2,.,.,.,20\n1,18,1,.,0,0,2,.,.,.,20\n1,20,.,.,0,1,2,.,.,.,20\n"
        "2,0,.,50,1,1,2,25,0,0,10\n2,4,1,.,0,0,2,.,.,.,10\n2,4,.,10,1,1,2,0,0,0,10\n2,4,<1,.,0,0,2,.,.,.,10\n"
    )
    problem = Problem(oral(), read_observations(tmp_path / "data.csv", oral()), ["CL"])
    infused = 5 * (1 - np.exp(-1)) * np.exp(-1)
    expected = [5 * np.exp(-3), 5 * (np.exp(-4.5) + np.exp(-1.5)), infused, infused + 1]
    assert_allclose(np.exp(problem.predict(np.array([[[5.0]]]))[0][0]), expected, 1e-3)
    assert problem.censored.tolist() == [3]


CLEAN = "group,compound,time,value\nA,drug,0.5,1.25\nA,drug,2,<0.05\n"


def test_a_spreadsheets_table_reads_like_a_clean_one(tmp_path):
    (tmp_path / "a.csv").write_text(CLEAN)
    untidy = (
        CLEAN.replace(",", ";").replace(".", ",").replace("drug", "Drug").replace("value", "Value ")
    )
    (tmp_path / "b.csv").write_text(f"Study 12\n;;;\n{untidy};;;\n")
    assert read_observations(tmp_path / "b.csv", oral()) == read_observations(
        tmp_path / "a.csv", oral()
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("drug,2", "drag,2"), "row 3: the model has no compound 'drag'"),
        (CLEAN.replace("group", "grop"), "unknown column 'grop'. Did you mean 'group'"),
        (CLEAN.replace("1.25", "-1"), "row 2: value is -1"),
        (CLEAN.split("\n")[0], "has no rows"),
        ("#ID,TIME,DV\n1,1,1\n2,1,1\n1,2,1\n", "row 4: this ID comes back"),
        ("ID,TIME,DV\n# a note\n1,2,1\n1,1,1\n", "row 4: TIME goes back"),
        ("ID TIME DV\n1 1 1\n", "commas, semicolons or tabs"),
        ("time,value,V\n1,1,20\n2,1,30\n", "row 3: V changes within"),
    ],
)
def test_faulty_observations_name_the_row_or_column(tmp_path, text, message):
    (tmp_path / "data.csv").write_text(text)
    with pytest.raises(gs.InputError, match=message):
        read_observations(tmp_path / "data.csv", oral())


def by_position(x, t):
    return [x[0] * np.exp(-t), x[1] + 0 * t]


def test_a_functions_outputs_and_parameters_keep_their_positions(calibrate):
    study = gs.Study(
        model=by_position,
        outputs={"compounds": ["parent", "met"], "times": [1]},
        parameters={"a": STANDARD, "b": STANDARD},
    )
    data = pd.DataFrame({"compound": ["met", "parent"], "time": [2, 3], "value": 1})
    problem = Problem(study, read_observations(data, study), ["b", "a"])
    assert_allclose(problem.predict(np.array([[[7.0, 1.0]]]))[0][0], [np.log(7), -3])
    fit = calibrate(study, data, parameters=["b", "a"], warmup=20, draws=10, chains=2)
    assert list(fit.as_study(study).parameters) == ["a", "b"]
    assert fit.status()["state"] == "finished"


def test_a_value_that_the_model_cannot_reach_is_refused(calibrate):
    with pytest.raises(gs.InputError, match="predicts 0 for drug at t = 0 in the group"):
        calibrate(oral(), pd.DataFrame({"time": [0, 1], "value": [0.01, 1.5]}))


def test_screening_leaves_out_only_what_it_found_negligible(run, calibrate, observed):
    priors = dict(oral().parameters)
    study = oral(calibration={"priors": {"ka": priors.pop("ka")}}, parameters=priors)
    fit = calibrate(study, observed, screened=run(study), prior_only=True)
    assert fit.parameters == ["CL", "V", "ka"]
