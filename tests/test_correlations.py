import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support import UNIT, formula, reference

import gsadist as gs
from gsadist.cases import algebraic
from gsadist.methods.base import Tile

NORMAL = {"distribution": "normal", "mean": 0, "sd": 1}
TREATMENTS = ["latent", "grouped", "kucherenko", "independent"]


def pairs(**rhos):
    return [{"between": [f"x{key[1]}", f"x{key[2]}"], "rho": rho} for key, rho in rhos.items()]


@pytest.mark.parametrize("rho", [-0.9, -0.7, -0.3, 0, 0.3, 0.7, 0.9])
@pytest.mark.parametrize("analysis", [*TREATMENTS, "shapley"])
def test_the_algebraic_models_match_their_closed_forms(run, rho, analysis):
    keys = algebraic.study(1, rho)
    keys["model"]["outputs"] = {str(number): text for number, text in algebraic.FORMULAS.items()}
    option = {"method" if analysis == "shapley" else "correlated": analysis}
    table = run(gs.Study(**keys), samples=32768, **option).table().astype({"compound": int})
    name, columns = (
        ("kucherenko", ["shapley"]) if analysis == "shapley" else (analysis, ["main", "total"])
    )
    known = reference("algebraic_indices")
    expected = known[(known.rho == rho) & (known.analysis == name)].set_index(["model", "factor"])
    assert_allclose(
        table.set_index(["compound", "parameter"]).loc[expected.index, columns],
        expected[columns],
        atol=0.01,
    )


@pytest.mark.parametrize("treatment", TREATMENTS)
def test_midazolam_matches_quadrature(run, treatment):
    table = run("midazolam", correlated=treatment, samples=16384).table().query("metric == 'auc'")
    expected = reference("midazolam_indices").query("analysis == @treatment")
    assert_allclose(
        table.set_index("parameter").loc[expected.factor, ["main", "total"]],
        expected[["main", "total"]],
        atol=0.015,
    )


@pytest.mark.parametrize(
    "options", [{}, {"correlated": "grouped"}, {"correlated": "kucherenko"}, {"method": "shapley"}]
)
def test_every_run_has_the_declared_marginals_and_correlations(options):
    truths = [
        stats.gamma(2, scale=3),
        stats.lognorm(0.5),
        stats.uniform(),
        stats.beta(2, 5),
        stats.norm(),
    ]
    priors = [
        {"distribution": "gamma", "shape": 2, "scale": 3},
        {"distribution": "lognormal", "median": 1, "sdlog": 0.5},
        UNIT,
        {"distribution": "beta", "alpha": 2, "beta": 5},
        NORMAL,
    ]
    matrix = [[1, -0.5, 0.4], [-0.5, 1, -0.3], [0.4, -0.3, 1]]
    correlations = [{"between": ["x1", "x2", "x3"], "matrix": matrix}, *pairs(r45=-0.8)]
    parameters = {f"x{i + 1}": prior for i, prior in enumerate(priors)}
    study = formula("x1", parameters=parameters, correlations=correlations, analysis=options)
    for rows in study.method.rows(Tile(0, 4096)).values():
        for x in rows.reshape(4096, -1, 5).swapaxes(0, 1):
            u = np.array([truth.cdf(column) for truth, column in zip(truths, x.T, strict=True)])
            assert stats.kstest(u, "uniform", axis=1).statistic.max() < 0.02
            assert_allclose(np.corrcoef(stats.norm.ppf(u)), study.joint.matrix, atol=0.02)


@pytest.mark.parametrize("options", [{}, {"correlated": "kucherenko"}, {"method": "shapley"}])
def test_the_order_of_declaration_changes_nothing(run, options):
    study = formula("x1 + x2 * x3 + x4", 4, NORMAL, correlations=pairs(r12=0.5, r13=-0.4, r23=-0.3))
    backwards = study.replace(parameters=dict(reversed(study.parameters.items())))
    a, b = (
        run(x, samples=16384, **options).table().set_index("parameter").iloc[:, 3::3]
        for x in (study, backwards)
    )
    assert_allclose(a, b.loc[a.index], atol=0.015)


def test_shapley_by_permutations_matches_the_closed_form(run):
    study = formula(
        " + ".join(f"x{i + 1}" for i in range(8)), 8, NORMAL, correlations=pairs(r14=0.7)
    )
    expected = np.array([1.7, 1, 1, 1.7, 1, 1, 1, 1]) / 9.4
    shapley = run(study, method="shapley", samples=32768).table().shapley
    assert_allclose(shapley, expected, atol=0.01)
    assert shapley.sum() == pytest.approx(1)


def test_the_default_is_latent_where_it_can_be_and_says_so(run):
    correlations = [*pairs(r12=0.5, r23=0.5), {"between": ["x4", "x5", "x6", "x7"], "rho": 0.36}]
    results = run(formula("x1 + x4", 7, NORMAL, correlations=correlations), samples=4096)
    total = results.indices().total.squeeze()
    assert total.to_series().round(2).pipe(lambda x: x[x > 0]).to_dict() == {
        "x1+x2+x3": 0.5,
        "x4": 0.32,
        "eta(x4+x5+x6+x7)": 0.18,
    }
    assert total.part.values.tolist() == ["block", *["unique"] * 4, "shared"]
    assert "x4 0.600" in " ".join(results.notes())
    assert "extracted 0.360" in " ".join(results.notes())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"correlated": "grouped"},
        {"correlated": "kucherenko"},
        *({"method": m} for m in ("shapley", "morris", "efast")),
    ],
)
def test_screening_is_safe_under_strong_dependence(run, options):
    study = formula("x1 * x3 + 1e-3 * x2", 4, NORMAL, correlations=pairs(r14=0.99))
    verdicts = run(study, samples=4096, **options).screening().verdict
    assert verdicts["x1"] != "negligible"
    assert verdicts[["x3", "x4"]].tolist() == ["influential", "negligible"]
    # eFAST's bias is above the cut-off here, so it cannot clear x2.
    assert verdicts["x2"] == ("undecided" if options.get("method") == "efast" else "negligible")


@pytest.mark.parametrize(
    ("correlations", "message"),
    [
        (pairs(r12=0.9, r13=0.9, r23=-0.9), "x1, x2, x3.*not positive definite"),
        (pairs(r12=1), "x1 and x2.*strictly between"),
        (pairs(r12=0.1, r21=0.1), "x2 and x1 are given twice"),
        (pairs(r19=0.1), "'x9' has no prior"),
        (pairs(r12=0.5, r23=0.5), r"x1\+x2\+x3.*grouped"),
        ([{"between": ["x1", "x2"], "matrix": [[2, 0.1], [0.1, 2]]}], "x1, x2.*not covariances"),
    ],
)
def test_impossible_correlations_name_the_parameters(correlations, message):
    with pytest.raises(gs.InputError, match=message):
        formula("x1", 3, correlations=correlations, analysis={"correlated": "latent"})
