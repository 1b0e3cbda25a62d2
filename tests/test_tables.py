import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from driftline.data.reading import read_data
from driftline.data.schema import Schema
from driftline.data.writing import write_array, write_table

CLEAN = pd.DataFrame({"a": [1.5, -3.25], "b": [2, 4]})


def read(tmp_path, text, columns=None, name="data.csv"):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_data(tmp_path / name, columns)


@pytest.mark.parametrize(
    "text",
    [
        "a,b\n1.5,2\n-3.25,4",
        "\ufeffa,b\r\n1.5,2\r\n-3.25,4\r\n",
        "a,b\r1.5,2\r-3.25,4\r",
        "a\tb\n1.5\t2\n-3.25\t4\n",
        "a;b\n1,5;2\n-3,25;4\n",
        '"a","b"\n"1.5","2"\n"-3.25","4"\n',
        "a, b \n +1.5, 2\n-325e-2 ,4.0\n",
        "\na,b\n\n1.5,2\n,\n  \n-3.25,4\n\n",
        "My table,\n,\na,b\n1.5,2\n-3.25,4\n",
        "Exported today\na,b\n1.5,2\n-3.25,4\n",
        "# a,b\n1.5,2\n-3.25,4\n",
        ",a,b\n0,1.5,2\n1,-3.25,4\n",
        "a,b,,\n1.5,2,,\n-3.25,4,,\n",
    ],
)
def test_files_as_people_save_them(tmp_path, text):
    pd.testing.assert_frame_equal(read(tmp_path, text), CLEAN)


def test_columns_are_chosen_in_order_and_the_rest_may_hold_anything(tmp_path):
    text = 'b,note,a\n2,"x; y,\nz",1.5\n4,,-3.25\n'
    pd.testing.assert_frame_equal(read(tmp_path, text, ["a", "b"]), CLEAN)


@pytest.mark.parametrize(
    ("text", "columns", "names"),
    [
        ("1.5,2\n-3.25,4\n", None, ["x0", "x1"]),
        ("0,1\n1.5,2\n-3.25,4\n", None, ["0", "1"]),
        ("2019,2020\n1.5,2\n-3.25,4\n", ["2019", "2020"], ["2019", "2020"]),
    ],
)
def test_a_first_row_of_numbers(tmp_path, text, columns, names):
    pd.testing.assert_frame_equal(read(tmp_path, text, columns), CLEAN.set_axis(names, axis=1))


@pytest.mark.parametrize(("text", "values"), [("0\n1\n0\n", [0, 1, 0]), ("0,1\n1,1\n", [0, 1, 1, 1]), ("x\n7\n", [7])])
def test_no_row_is_taken_for_a_header(tmp_path, text, values):
    assert read(tmp_path, text).to_numpy().ravel().tolist() == values


@pytest.mark.parametrize(
    ("text", "columns", "message"),
    [
        ("a,b\n1,2\n\n \n3,n/k\n", None, 'column "b", row 5: "n/k" is not a number'),
        ("a,b\n1,2\n3,\n", None, 'column "b", row 3: the cell is empty'),
        ("a,b\n1,inf\n", None, '"inf" is not a number'),
        ("a,b\nkg,m\n1,2\n", None, 'row 2: "kg"'),
        ("a,b\n1,2\n3,4,5\n", None, "row 3: it has 3 cell"),
        ("a,b\n1,2\n3\n", ["a"], "row 3: it has 1 cell"),
        ("a;b\n1,234;2\n", None, "only one way"),
        ("a;b\n1,5;2.500\n", None, "only one way"),
        ("a\n1,5\n2,5\n", None, "decimal point"),
        ("2019,2020\n1.5,2.5\n", None, "names or data"),
        ("k,a\nx,1\ny,2\nTotal,3\n", ["a"], "row 4: it is the total"),
        ("a,a\n1,2\n", None, 'two columns named "a"'),
        ("a,\n1,2\n", None, "column 2 has no name|one cell stands above"),
        ("mass,b\n1,2\n", ["Mass"], 'no column "Mass"; did you mean "mass"'),
        ("a,b\n1,2\n", ["z"], "choose from a, b"),
        ("a,b\n1,2\n", ["a", "a"], "twice"),
        ("a,b\n", None, "no rows"),
        ("a,b", None, "no rows"),
        ("", None, "is empty"),
        ("a,b\n1,2\n".encode("utf-16"), None, "UTF-8"),
    ],
)
def test_a_bad_or_ambiguous_file_is_named(tmp_path, text, columns, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text, columns)


def test_arrays_are_read_without_pickle(tmp_path):
    np.save(tmp_path / "good.npy", CLEAN.to_numpy())
    assert read_data(tmp_path / "good.npy", ["x1"]).x1.tolist() == [2, 4]
    np.save(tmp_path / "objects.npy", np.array([{}]))
    (tmp_path / "short.npy").write_bytes((tmp_path / "good.npy").read_bytes()[:-3])
    (tmp_path / "empty.npy").touch()
    for name in ("objects.npy", "short.npy", "empty.npy"):
        with pytest.raises(ValueError, match=r"not a whole \.npy array"):
            read_data(tmp_path / name)


@given(
    values=arrays(np.float64, (5, 2), elements=st.floats(allow_nan=False, allow_infinity=False)),
    name=st.sampled_from(["=1+1", "@x", "'=x", "a,b", 'say "hi"', "größe", "<b>"]),
    separator=st.sampled_from(",\t"),
)
def test_what_is_written_reads_back_exactly(values, name, separator):
    with tempfile.TemporaryDirectory() as scratch:
        table, array, batches = Path(scratch, "t.csv"), Path(scratch, "a.npy"), torch.from_numpy(values).split(2)
        write_table(table, map(Schema.of_floats((name, "y")).frame, batches), separator)
        write_array(array, batches, 5)
        assert list(read_data(table)) == [name, "y"]
        assert table.read_text(encoding="utf-8").lstrip('"')[0] not in "=@"
        np.testing.assert_array_equal(read_data(table), values)
        np.testing.assert_array_equal(np.load(array), values)
