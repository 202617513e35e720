import contextlib
import math

import numpy as np
import pandas as pd
import pytest
import sympy
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats
from support import formula, oral, oral_keys

import gsadist as gs
from gsadist.models import expressions
from gsadist.models.graph import Graph
from gsadist.study.parameters import read_table

LOG = math.sqrt(math.log(1.09))


@pytest.mark.parametrize(
    ("keys", "truth"),
    [
        ("uniform low=1 high=3", stats.uniform(1, 2)),
        ("Log-Uniform low=1 high=30", stats.loguniform(1, 30)),
        ("normal mean=4 sd=2", stats.norm(4, 2)),
        ("normal mean=4 cv=0.5 low=0 high=5", stats.truncnorm(-2, 0.5, 4, 2)),
        ("normal mean=0 sd=1 low=10", stats.truncnorm(10, np.inf)),
        ("lognormal median=5 sdlog=0.3", stats.lognorm(0.3, scale=5)),
        ("lognormal median=5 gsd=2", stats.lognorm(math.log(2), scale=5)),
        ("lognormal median=5 cv=0.3", stats.lognorm(LOG, scale=5)),
        ("lognormal mean=5 cv=0.3", stats.lognorm(LOG, scale=5 / math.sqrt(1.09))),
        ("triangular low=1 mode=2 high=5", stats.triang(0.25, 1, 4)),
        ("triangular low=1 mode=1 high=5", stats.triang(0, 1, 4)),
        ("beta alpha=2 beta=5", stats.beta(2, 5)),
        ("gamma shape=2 rate=4", stats.gamma(2, scale=0.25)),
        ("gamma mean=6 sd=3", stats.gamma(4, scale=1.5)),
        ("bernoulli p=0.3", stats.bernoulli(0.3)),
    ],
)
def test_priors_match_scipy(keys, truth):
    name, *pairs = keys.split()
    prior = gs.Prior(distribution=name, **{k: float(x) for k, x in (p.split("=") for p in pairs)})
    u = np.linspace(0.0013, 0.9991, 41)
    assert_allclose(prior.quantile(u), truth.ppf(u), 1e-9)


def test_truncated_log_and_discrete_priors():
    u = np.linspace(0.01, 0.99, 9)
    cut = gs.Prior(distribution="lognormal", median=1, sdlog=1, low=0, high=math.e)
    assert_allclose(np.log(cut.quantile(u)), stats.truncnorm(-np.inf, 1).ppf(u))
    peaked = gs.Prior(distribution="logtriangular", low=1, mode=10, high=1e4)
    assert_allclose(np.log10(peaked.quantile(u)), stats.triang(0.25, 0, 4).ppf(u))
    levels = gs.Prior(distribution="discrete", values=[5, 1, 2], probabilities=[0.5, 0.2, 0.3])
    assert levels.quantile([0.1, 0.3, 0.6]).tolist() == [1, 2, 5]


def edited(path, value):
    keys = table = oral_keys()
    *parents, last = path.split(".")
    for key in parents:
        table = table[0] if isinstance(table := table.setdefault(key, {}), list) else table
    table[last] = value
    if value is None:
        del table[last]
    return keys


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("analyses", {}, "Did you mean 'analysis'"),
        ("analysis.sample", 5, "analysis: Unknown key 'sample'. Did you mean 'samples'"),
        ("analysis.method", "sobel", "analysis.method: .*Did you mean 'sobol'"),
        ("model.rate", {}, "Did you mean 'rates'"),
        (
            "model.rates.gut",
            "-kaa * gut",
            "model.rates.gut: 'kaa' is not defined. Did you mean 'ka'",
        ),
        ("model.rates.gut", "-ka * ", "model.rates.gut: Cannot read"),
        ("model.rates.gut", None, "State 'gut' has no rate"),
        ("model.definitions", {"a": "b", "b": "a + 1"}, "circular: . -> . -> ."),
        ("model.parameters.ke", "central / V", "parameters.ke depends on time or on a state"),
        ("model.set", {"kee": 1}, "model.set: .*Did you mean 'ke'"),
        ("doses.into", "gutt", r"doses\[1\].into.*Did you mean 'gut'"),
        ("doses.count", 3, r"doses\[1\]: .*needs `every`"),
        ("doses.time", -1, r"doses\[1\].time"),
        ("outputs.times", [-1, 2], "before the simulation starts"),
        ("outputs.times", None, "times is required"),
        ("outputs.compounds", ["drag"], "Did you mean 'drug'"),
        ("outputs.metrics", ["cmx"], "Did you mean 'cmax'"),
        ("parameters.Cl", {"distribution": "uniform", "low": 1, "high": 2}, "Did you mean 'CL'"),
        ("parameters.ka.low", 10, "parameters.ka: `low` .10. is above `high`"),
        ("parameters.ka.low", 3, "parameters.ka: .*`set`"),
        ("parameters.ka.low", 0, "parameters.ka: .*above 0"),
        ("parameters.CL.sd", 1, "parameters.CL: A lognormal prior takes"),
        ("parameters.CL.median", "five", "parameters.CL.median: .*number"),
        ("parameters.CL", 5, "parameters.CL: Expected a table"),
    ],
)
def test_mistakes_are_named_with_their_place(path, value, message):
    with pytest.raises(gs.InputError, match=message):
        gs.Study(**edited(path, value))


def value_of(text, **names):
    graph = Graph()
    return expressions.build(text, graph, lambda name: graph.number(names[name])).value


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("-2^2 + 2^3^2 * 2", 1020),
        ("S + N * E - gamma + lambda", 7),
        ("gamma(N + 2) + 7 % 4", 9),
        ("1 if S < N <= 2 and not E == 4 else 0", 1),
        ("max(S, N, E)\n + 1e1 + .5", 13.5),
        (" + ".join(["S"] * 2000), 2000),
    ],
)
def test_expressions_mean_what_modellers_expect(text, expected):
    assert value_of(text, S=1, N=2, E=3, gamma=5, **{"lambda": 5}) == expected


@pytest.mark.parametrize(
    "text",
    [
        "__import__('os')",
        "x.real",
        "(lambda: 1)()",
        "[1]",
        "f(1)",
        "1j",
        "(" * 500 + "1" + ")" * 500,
    ],
)
def test_anything_else_is_refused(text):
    with pytest.raises(gs.InputError):
        expressions.names_in(text)


@settings(max_examples=600)
@given(
    st.lists(
        st.sampled_from(
            [*"x1.e_()+-*/^%<>=,! é²", " if ", " else ", " and ", "not ", "max", "exp", "9**9"]
        ),
        max_size=14,
    )
)
def test_fuzzed_expressions_give_names_or_a_clear_error(parts):
    text = "".join(parts)
    with contextlib.suppress(gs.InputError):
        assert all(name in text for name in expressions.names_in(text))


trees = st.recursive(
    st.sampled_from(["x1", "x2", "2.0", "0.5", "t"]),
    lambda inner: (
        st.builds("({} {} {})".format, inner, st.sampled_from("+-*"), inner)
        | st.builds("({} / (1 + {}**2))".format, inner, inner)
        | st.builds("{}({})".format, st.sampled_from(["sin", "tanh", "abs", "atan"]), inner)
    ),
    max_leaves=8,
)


@settings(max_examples=25)
@given(trees)
def test_compiled_expressions_and_their_derivatives_agree_with_sympy(text):
    from gsadist.models.graph import Tier, substitute
    from gsadist.solver.calculus import gradients
    from gsadist.solver.hoisting import hoist

    point = {"x1": 0.3, "x2": -1.7, "t": 0.9}
    symbols = {name: sympy.Symbol(name, real=True) for name in point}
    truth, at = sympy.sympify(text, symbols), {symbols[name]: x for name, x in point.items()}
    graph = Graph()
    leaves = {name: graph.leaf(name, Tier.SAMPLE if name == "x2" else Tier.STATE) for name in point}
    (node,) = hoist([expressions.build(text, graph, leaves.get)])
    slope = gradients([node], [leaves["x1"]])[0].get(leaves["x1"], graph.number(0))
    ours = substitute([node, slope], {leaves[name]: graph.number(x) for name, x in point.items()})
    expected = [float(x.subs(at)) for x in (truth, truth.diff(symbols["x1"]))]
    assert_allclose([x.value for x in ours], expected, 1e-10, 1e-12)
    y = gs.simulate(formula({"y": truth}, outputs={"times": [0.9]}), {"x1": 0.3, "x2": -1.7})
    assert y.item() == pytest.approx(expected[0], abs=1e-12)


def test_nominal_values_and_derived_parameters():
    study = oral(model=oral_keys()["model"] | {"set": {"CL": 8}})
    assert (study.nominal["CL"], study.nominal["ke"]) == (8, 0.2)
    assert_allclose(gs.simulate(study), gs.simulate(oral(), {"CL": 8}), 1e-5)
    with pytest.raises(gs.InputError, match="Did you mean 'CL'"):
        gs.simulate(study, pd.DataFrame({"CL": [1], "CLL": [2]}))


CLEAN = (
    "name,distribution,low,high,median,cv,source\nka,uniform,0.5,2,,,a b\nCL,lognormal,,,5.5,0.3,\n"
)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace(".", ","),
        "\ufeffPriors, version 2\r\n\r\n" + CLEAN.replace("\n", ",\r\n,,,\r\n"),
        CLEAN.replace("name,distribution", " Name , DISTRIBUTION").replace("0.3", "30%"),
    ],
)
def test_untidy_tables_of_priors_read_like_clean_ones(tmp_path, text):
    (tmp_path / "clean.csv").write_text(CLEAN)
    (tmp_path / "untidy.csv").write_bytes(text.encode())
    pd.read_csv(tmp_path / "clean.csv").to_excel(tmp_path / "book.xlsx", index=False, startrow=2)
    clean, *others = (
        read_table(tmp_path / name) for name in ("clean.csv", "untidy.csv", "book.xlsx")
    )
    assert clean["CL"].cv == 0.3
    assert [{k: p.model_dump() for k, p in x.items()} for x in others] == [
        {k: p.model_dump() for k, p in clean.items()}
    ] * 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("5.5", "=1+1"), "row 3: median is '=1.1'"),
        (CLEAN.replace("CL,", "ka,"), "row 3: 'ka' appears twice"),
        (CLEAN.replace("median", "medain"), "Did you mean 'median'"),
        ("name;distribution;low;high\nV;uniform;1,200;3,400\n", "decimals or thousands"),
        ("", "empty"),
    ],
)
def test_faulty_tables_name_the_row_or_column(tmp_path, text, message):
    (tmp_path / "priors.csv").write_text(text)
    with pytest.raises(gs.InputError, match=message):
        read_table(tmp_path / "priors.csv")


def test_an_empirical_prior_follows_its_sample():
    sample = stats.norm.ppf((np.arange(500) + 0.5) / 500)[::-1]
    u = np.linspace(0.01, 0.99, 50)
    whole = gs.Prior(distribution="empirical", values=sample.tolist())
    assert_allclose(whole.quantile(u), stats.norm.ppf(u), atol=0.005)
    assert_allclose(whole.replace(low=0).quantile(u), stats.halfnorm.ppf(u), atol=0.01)
