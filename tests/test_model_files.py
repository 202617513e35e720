import contextlib

import libsbml
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from support import UNIT, shared

import gsadist as gs
from gsadist.models.mcsim.translate import translate
from gsadist.workflow.starter import init

MCSIM = """States = {A};
Outputs = {C};
Inputs = {Drip};
BW = 70; V_per_kg = 0.5; CL = 7;
V = 1;
k = CL / 35;
Initialize { V = V_per_kg * BW; A = 70; }
Dynamics { dt(A) = Drip - k * A; }
CalcOutputs { C = A / V * (3 / 2); }
End.
"""
INPUTS = {
    "Diet": 0.3,
    "Drip": "NDoses(3, 10, 4, 0, 1, 3, 9)",
    "Tablets": "Events(Gut, 3, 2, 5, 10, Add, Multiply, Replace, 50, 0.5, 20)",
    "Sampling": "Spikes(2, 7, 9, 4, 12)",
}


@pytest.fixture
def mcsim(tmp_path):
    def study(text=MCSIM, parameters=(), **model):
        (tmp_path / "one.model").write_text(text)
        return gs.Study(
            model={"file": tmp_path / "one.model", **model},
            outputs={"times": [5]},
            parameters=dict(parameters),
        )

    return study


def test_mcsim_examples_match_gnu_mcsim():
    folder = shared("formats/mcsim")
    for name, rows in pd.read_csv(folder / "expected.csv").groupby("model"):
        model = {"file": folder / name} | (
            {"start": 1, "inputs": INPUTS} if "external" in name else {}
        )
        study = gs.Study(
            model=model,
            outputs={"compounds": list(rows.output.unique()), "times": rows.time.unique()},
        )
        y = gs.simulate(study, rtol=1e-10)[0].to_series()
        assert_allclose(
            y[list(zip(rows.output, rows.time, strict=True))], rows.value, 1e-6, 1e-9, err_msg=name
        )


def test_globals_follow_the_parameters_they_are_defined_from(mcsim):
    y = gs.simulate(mcsim(), {"CL": [7, 14], "BW": [70, 35]})
    assert_allclose(y.squeeze(), [2 * np.exp(-1), 4 * np.exp(-2)], 1e-5)


def test_a_name_that_initialize_overwrites_is_refused(mcsim):
    for keys in ({"set": {"V": 2}}, {"parameters": {"V": UNIT}}):
        with pytest.raises(
            gs.InputError, match=r"Initialize overwrites it\. Use V_per_kg, BW instead"
        ):
            mcsim(**keys)


def test_inputs_are_constants_or_schedules_that_may_be_uncertain(mcsim):
    assert gs.simulate(mcsim(inputs={"Drip": 14})).item() == pytest.approx(2)
    study = mcsim(inputs={"Drip": "PerDose(14, 24, 0, hours)"}, parameters={"hours": UNIT})
    assert_allclose(
        gs.simulate(study, {"hours": [0, 3, 9]}).squeeze(), 2 * np.exp([-1, -0.4, 0]), 1e-5
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("CL = 7;", "CL = 7", "one.model, line 5: 'V' is not expected"),
        ("k * A", "k * A^2", r"line 8: .*pow\(a, b\)"),
        ("k * A", "kk * A", "line 8: kk is not defined"),
        ("k * A", "CalcDelay(A, 1)", "line 8: .*delays"),
        ("A = 70;", 'Inline(system("true"););', "line 7: .*inline C"),
        ("dt(A) =", "x =", "no dt.. for the state A"),
        ("End.", "", "without `End"),
    ],
)
def test_faulty_mcsim_files_give_their_line(mcsim, old, new, message):
    with pytest.raises(gs.InputError, match=message):
        mcsim(MCSIM.replace(old, new))


PIECES = [
    *"{}()[];=,?:-/#\n",
    "",
    "dt(",
    "A",
    "V",
    "t",
    "i",
    "[0-1]",
    "Drip",
    "PerDose(",
    "Events(",
    "States",
    "1e999",
    "08",
]


@settings(max_examples=500)
@given(
    st.lists(
        st.tuples(st.integers(0, len(MCSIM)), st.integers(0, 6), st.sampled_from(PIECES)),
        max_size=3,
    )
)
def test_fuzzed_mcsim_files_give_a_model_or_a_clear_error(edits):
    text = MCSIM
    for position, length, piece in edits:
        text = text[:position] + piece + text[position + length :]
    with contextlib.suppress(gs.InputError):
        model = gs.OdeModel(**translate(text, "fuzz", {}, 0))
        model.check([])
        assert set(model.rates) == set(model.states)


def test_a_starter_study_runs_as_it_is(run, mcsim, tmp_path):
    mcsim()
    verdicts = (
        run(init(str(tmp_path / "one.model"), tmp_path / "starter.toml"), samples=256)
        .screening()
        .verdict
    )
    assert verdicts.to_dict() == dict.fromkeys(["BW", "V_per_kg", "CL"], "influential")


def sbml(path, trigger="time >= next", change=lambda model: None):
    """Elimination from 2 L, with a dose every 4 h from an event that moves its own trigger."""
    document = libsbml.SBMLDocument(3, 2)
    model = document.createModel()

    def make(item, **keys):
        for key, value in keys.items():
            getattr(item, f"set{key}")(libsbml.parseL3Formula(value) if key == "Math" else value)
        return item

    make(model.createCompartment(), Id="body", Size=2, Constant=True)
    flags = {"Constant": False, "BoundaryCondition": False, "HasOnlySubstanceUnits": False}
    make(model.createSpecies(), Id="S", Compartment="body", InitialConcentration=3, **flags)
    make(model.createParameter(), Id="next", Value=4, Constant=False)
    reaction = make(model.createReaction(), Id="loss", Reversible=False)
    make(reaction.createReactant(), Species="S", Stoichiometry=1, Constant=True)
    law = make(reaction.createKineticLaw(), Math="k * S * body")
    make(law.createLocalParameter(), Id="k", Value=0.25)
    event = make(model.createEvent(), UseValuesFromTriggerTime=True)
    make(event.createTrigger(), Math=trigger, InitialValue=False, Persistent=True)
    make(event.createEventAssignment(), Variable="S", Math="S + 3")
    make(event.createEventAssignment(), Variable="next", Math="next + 4")
    change(model)
    libsbml.writeSBMLToFile(document, str(path))
    return gs.Study(
        model={"file": path}, outputs={"times": [2, 4, 9], "compounds": ["S", "S_amount"]}
    )


def test_sbml_with_timed_events_matches_the_closed_form(tmp_path):
    y = gs.simulate(sbml(tmp_path / "m.xml"), {"loss_k": [0.5], "S_initial": [1]})[0]
    expected = np.array(
        [np.exp(-1), np.exp(-2) + 3, np.exp(-4.5) + 3 * np.exp(-2.5) + 3 * np.exp(-0.5)]
    )
    assert_allclose(y, [expected, 2 * expected], 1e-5)


def test_unsupported_sbml_is_refused_by_name(tmp_path):
    def delay(model):
        model.getEvent(0).createDelay().setMath(libsbml.parseL3Formula("1"))

    def algebraic(model):
        model.createAlgebraicRule().setMath(libsbml.parseL3Formula("next - 1"))

    for keys, message in [
        ({"trigger": "S < 1"}, "triggered by a state"),
        ({"change": delay}, "event delays"),
        ({"change": algebraic}, "algebraic rules"),
    ]:
        with pytest.raises(gs.InputError, match=message):
            gs.simulate(sbml(tmp_path / "m.xml", **keys))
    (tmp_path / "page.xml").write_text("<html><body>Not found</body></html>")
    with pytest.raises(gs.InputError, match=r"page\.xml, line \d+: this is not valid SBML"):
        gs.Study(model={"file": tmp_path / "page.xml"})
