from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import gsadist as gs
from gsadist.tables import Table

PLAIN = st.floats(allow_nan=False).map(repr) | st.integers(-9, 10**20).map(str)
ODD = ["", " ", "NA", ".", "#N/A", "True", "1,5", '"2"', " 3 ", "x", "−1", "# note", "1_0", "0x1"]
ODD += ["a", "inf", "-", "1e", "1d3", '"', "+1", "01", "-nan"]
ROWS = st.lists(PLAIN, min_size=3, max_size=3) | st.lists(PLAIN | st.sampled_from(ODD), max_size=4)


@settings(max_examples=400)
@given(st.lists(ROWS, max_size=3), st.sampled_from(",;\t"), st.sampled_from(["", "Title\n\n"]))
def test_declaring_columns_numeric_changes_nothing(tmp_path_factory, rows, separator, title):
    path = tmp_path_factory.getbasetemp() / "table.csv"
    lines = [separator.join(row) + "\n" for row in [["a", "B", "name"], *rows]]
    path.write_text(title + "".join(lines), encoding="utf-8")

    def read(numeric):
        try:
            table = Table(path, ["a", "b", "name"], numeric=numeric)
            numbers = [table.numbers(name) for name in "ab"]
        except gs.InputError as error:
            return [], str(error)
        return numbers, (list(table.frame.index), table.texts("name"))

    (fast, fast_rest), (careful, careful_rest) = read(["a", "b"]), read([])
    assert fast_rest == careful_rest
    assert_allclose(fast, careful, rtol=1e-14)
