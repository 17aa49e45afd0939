import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdeguard.errors import InputError
from pdeguard.io.tables.encoding import decode
from pdeguard.io.tables.formats import read_table, write_table

CLEAN = "tag,Temp °C,flow\nA,1.5,-2e-3\nB,1234.25,\n"
SAVED = {
    "clean": CLEAN.encode(),
    "bom and crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": CLEAN.replace("\n", "\r").encode(),
    "windows": CLEAN.encode("cp1252"),
    "unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "german": "tag;Temp °C;flow\nA;1,5;-0,002\nB;1.234,25;\n".encode(),
    "quoted commas": 'tag,Temp °C,flow\nA,"1,5","−0,002"\nB,"1 234,25",#N/A\n'.encode(),
    "title": ("Plant 3, Monday,\n\n" + CLEAN).encode(),
    "title as a sheet pads it": ("Plant 3,,\nMonday,10:00,\n,,\n" + CLEAN).encode(),
    "a count above the header": ("2,3\n" + CLEAN).encode(),
    "empty rows": CLEAN.replace("\nB", "\n\n,,\n  \nB").encode(),
    "long comment": ("# made on 1 May, 2024\n" * 70 + CLEAN).encode(),
    "comments under the header": CLEAN.replace("\nA", "\n#\n# by, at, for, and\nA").encode(),
    "a comment between rows": CLEAN.replace("\nB", "\n,,\n# paused, then restarted\nB").encode(),
    "aligned, with a comment": b'tag "Temp \xb0C" flow\nA 1.5 -2e-3\n# at 10 Hz from here\nB 1234.25 nan\n',
    "aligned": b'  tag "Temp \xb0C"   flow \n    A       1.5  -2e-3\n    B   1234.25    nan\n',
    "bytes beyond windows-1252": CLEAN.replace("flow", "flow,\x8d\x90").encode("latin-1"),
    "a hint for Excel": ("sep=;\n" + CLEAN.replace(",", ";")).encode(),
    "commas in names": "tag;Temp °C;flow;by, at, for\nA;1,5;-0,002;\nB;1234,25;;\n".encode(),
    "semicolons in remarks": "tag,Temp °C,flow,note\nA,1.5,-2e-3,a;b\nB,1234.25,,c;d\n".encode(),
    "retyped": " TAG , temp_°c , Flow\n A , 1.5 , -2E-3 ,\nB,1234.25\n".encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_every_way_of_saving_reads_alike(tmp_path, form):
    (tmp_path / "a.csv").write_bytes(SAVED[form])
    table = read_table(tmp_path / "a.csv")
    assert table.text("tag").tolist() == ["A", "B"]
    assert table.numbers("Temp °C").tolist() == [1.5, 1234.25]
    np.testing.assert_array_equal(table.numbers("flow"), [-0.002, np.nan])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x;y\n1,234;1\n", "line 2: '1,234' in column 'x' may hold decimals or thousands"),
        ("x;y\n1.234;1\n", "may hold decimals or thousands"),
        ("x;y\n1.5;1\n2,5;1\n", "line 3.*another decimal mark"),
        ("Title\nx,y\n1,2\n\n3 m,4\n", "line 5: '3 m' in column 'x' is not a number"),
        ("x,y\n1,2\n1,5,2\n1,2\n1,2\n", "line 3: the row has more cells"),
        ("x y z\n1 2 3\n4   6\n7 8 9\n", "line 3: the row has fewer cells"),
        ("x,y\n1,2,ok\n3,4,ok\n", "line 2: the row has more cells than the header on line 1"),
        ("1,2\n3,4,5\n6,7,8\n", "line 1 has fewer numbers .* may be a title or a row"),
        ("x,X\n1,2\n", "2 columns named 'x'"),
        ("xx,y\n1,2\n", "no column 'x'. The nearest is 'xx'"),
        ("x,y\n", "no rows"),
        pytest.param("x," * 3000 + "\n" * 10**6 + "1", "GiB of memory", id="short lines under a long one"),
        ("\n", "is empty"),
        ("PK\x03\x04\0\0\0", "not text"),
    ],
)
def test_unusable_tables_name_the_cause(tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_table(tmp_path / "a.csv").numbers("x")


@pytest.mark.parametrize("saved", ["utf-8", "\ufeffutf-8", "\ufeffutf-16-le", "\ufeffutf-16-be", "cp1252"])
@pytest.mark.parametrize("name", ["±", "€ µ", "Größe"])
def test_a_few_symbols_show_the_encoding_and_give_the_bytes_back(tmp_path, saved, name):
    encoding = saved.lstrip("\ufeff")
    data = f"{saved.removesuffix(encoding)}t;{name}\n1;2\n".encode(encoding)
    (tmp_path / "a.csv").write_bytes(data)
    found = decode(tmp_path / "a.csv")
    assert found.text == f"t;{name}\n1;2\n"
    assert (found.mark + found.text).encode(found.encoding) == data


@pytest.mark.parametrize(
    ("text", "second"),
    [
        ("1,\n2,5\n3,6\n", [np.nan, 5, 6]),
        ("Plant,,\n1,,\n2,5,\n3,6,1\n4,7,1\n", [np.nan, 5, 6, 7]),
        ("# dt 0.1 s\n1 4 7\n2 5 8\n", [4, 5]),
        ("# Step test\n1 4\n2 5\n", [4, 5]),
        ("2 3\n1 4 7\n2 5 8\n", [4, 5]),
        ("on,4\noff,5\n", [4, 5]),
    ],
)
def test_with_no_header_no_row_is_lost_and_no_title_read(tmp_path, text, second):
    (tmp_path / "a.csv").write_text(text)
    np.testing.assert_array_equal(read_table(tmp_path / "a.csv").named_for(["1"]).numbers("1"), second)


@pytest.mark.parametrize("stamp", ["7", "2014-01-01 00:00"])
@pytest.mark.parametrize(
    "above", ["# t,y\n", "# t,y\n#\n# a licence\n", "# t,y\n# Hesse, Germany\n", "# a, b\n# t,y\n"]
)
def test_any_comment_may_be_the_header(tmp_path, above, stamp):
    (tmp_path / "a.csv").write_text(f"{above}{stamp},4\n{stamp},5\n")
    table = read_table(tmp_path / "a.csv").named_for(["y"])
    assert table.numbers("y").tolist() == [4, 5]
    assert table.text("t").tolist() == [stamp] * 2


def test_a_comment_is_no_step_and_a_label_is_no_comment(tmp_path):
    (tmp_path / "a.csv").write_text("case,x\n# 1,4\n# paused, twice\n,\n# 2,5\n")
    table = read_table(tmp_path / "a.csv")
    assert table.text("case").tolist() == ["# 1", "# 2"]
    assert table.empty_above.tolist() == [0, 1]
    (tmp_path / "a.csv").write_text("Title\n#,x\n1,4\n2,5\n")
    assert read_table(tmp_path / "a.csv").numbers("x").tolist() == [4, 5]


def test_a_title_as_wide_as_the_table_is_no_row(tmp_path):
    (tmp_path / "a.csv").write_text("Run 12\n1 4\n2 5\n")
    with pytest.raises(InputError, match="Its columns: 'Run', '12'"):
        read_table(tmp_path / "a.csv").named_for(["1"]).numbers("1")


def test_a_line_may_be_of_any_length(tmp_path):
    values = np.random.default_rng(0).random((2, 1000))
    names = [f"{'long_' * 30}{k}" for k in range(1000)]
    np.savetxt(tmp_path / "a.csv", values, delimiter=",", header=",".join(names), comments="")
    np.testing.assert_array_equal(read_table(tmp_path / "a.csv").numbers(names[-1]), values[:, -1])


def test_the_decimal_mark_comes_from_other_columns_or_the_caller(tmp_path):
    (tmp_path / "a.csv").write_text("x;y\n1,234;0,5\n")
    assert read_table(tmp_path / "a.csv").numbers("x") == 1.234
    assert read_table(tmp_path / "a.csv", ".").numbers("x") == 1234


@pytest.mark.parametrize("suffix", [".csv", ".TSV", ".parquet"])
@given(st.lists(st.tuples(st.floats(), st.text("=+-@'\",;|aé1", max_size=6)), min_size=1, max_size=5))
def test_round_trip_is_exact(tmp_path_factory, suffix, rows):
    path = tmp_path_factory.mktemp("table") / f"a{suffix}"
    numbers, text = zip(*rows, strict=True)
    write_table(path, {"k": np.arange(len(rows)), "x": numbers, "=name": text})
    table = read_table(path)
    np.testing.assert_array_equal(table.numbers("x"), numbers)
    assert tuple(table.text("=name")) == text


def test_text_is_never_a_formula(tmp_path):
    write_table(tmp_path / "a.csv", {"@x": ["=1+1", "-2", "ok"], "y": np.float32([-0.1, 1, 2])})
    frame = pd.read_csv(tmp_path / "a.csv")
    assert frame["'@x"].tolist() == ["'=1+1", "'-2", "ok"]
    assert frame["y"][0] == pytest.approx(float(np.float32(-0.1)), rel=1e-14)
