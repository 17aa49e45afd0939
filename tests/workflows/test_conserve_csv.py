"""Long and wide tables."""

import io

import numpy as np
import pandas as pd
import pytest
from gridded import assert_held, drifting, globe, globe_area

import pdeguard as pg

X, U = np.array([0, 0.1, 0.3, 0.6, 1]), drifting(4, 5).round(4)
LONG = pd.DataFrame({"t": np.repeat(np.arange(4) / 2, 5), "x": np.tile(X, 4), "u": U.ravel()})


@pytest.fixture
def rewrite(tmp_path):
    def run(data, **options):
        (tmp_path / "in.csv").write_bytes(data)
        pg.conserve_file(tmp_path / "in.csv", tmp_path / "out.csv", **options)
        return (tmp_path / "out.csv").read_bytes()

    return run


@pytest.fixture
def correct(rewrite):
    def run(frame, index=False, **options):
        written = rewrite(frame.to_csv(index=index).encode(), **options)
        return pd.read_csv(io.BytesIO(written))

    return run


def assert_conserved(u):
    assert_held(np.trapezoid(np.reshape(u, U.shape), X), np.trapezoid(U, X))


def test_long_rows_in_any_order_with_other_columns(correct):
    frame = LONG.assign(step=np.repeat(range(4), 5), note='say "a, b"\nc', depth=U.ravel() + 1).sample(
        20, random_state=0
    )
    new = correct(frame[["note", "u", "depth", "x", "step", "t"]], index=True, var="u")
    assert_conserved(new.sort_values(["t", "x"]).u)
    pd.testing.assert_frame_equal(
        new[frame.columns].drop(columns="u"), frame.drop(columns="u").reset_index(drop=True)
    )


def test_a_field_named_like_an_axis(correct):
    assert_conserved(correct(LONG.rename(columns={"u": "depth"})).depth)
    assert_conserved(correct(LONG.rename(columns={"u": "T"}), var="T")["T"])


DAYS = pd.to_datetime(["2023-12-11", "2024-01-09", "2024-01-10", "2024-02-01"])


@pytest.mark.parametrize("form", ["%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y %H:%M", "%d-%b-%y", "%Y-%m-%d"])
@pytest.mark.parametrize("step", [1, -1])
def test_dates_oldest_or_newest_first(correct, form, step):
    days = DAYS.strftime(form)
    assert_conserved(correct(LONG.assign(t=days.repeat(5))[::step]).u[::step])
    wide = pd.DataFrame(U.T, pd.Index(X, name="x"), days).iloc[:, ::step]
    assert_conserved(correct(wide, index=True).iloc[:, 1:].T[::step])


def test_unsorted_dates_must_show_which_is_the_earliest(correct):
    frame = LONG.assign(t=np.repeat(["01/03/2024", "02/01/2024", "05/02/2024", "04/02/2024"], 5))
    with pytest.raises(pg.InputError, match="day or the month first"):
        correct(frame)


@pytest.mark.parametrize("separator", [" ", ","])
def test_what_numpy_saves_as_text(rewrite, separator):
    def corrected(values, **options):
        np.savetxt(data := io.BytesIO(), values, delimiter=separator, **options)
        return np.loadtxt(io.BytesIO(rewrite(data.getvalue())), delimiter=separator)

    assert_conserved(corrected(LONG, header=f"run 3\n{separator.join(LONG)}")[:, 2])
    assert_held(corrected(U).sum(1), U.sum(1))


@pytest.mark.parametrize("column", [1, 4])
@pytest.mark.parametrize("blank", ["", "NaN"])
def test_a_gap_in_the_first_row_of_a_matrix(rewrite, column, blank):
    u = U.copy()
    u[:, column] = np.nan
    new = rewrite(pd.DataFrame(u).to_csv(header=False, index=False, na_rep=blank).encode())
    assert_held(pd.read_csv(io.BytesIO(new), header=None).sum(axis=1), np.nansum(u, 1))


def test_columns_of_weights_and_totals_and_a_key_for_runs(correct):
    frame = pd.concat([LONG.assign(scenario=name, mass=mass + LONG.t) for name, mass in [("a", 6), ("b", 7)]])
    new = correct(frame.assign(w=1 + frame.x), total="mass", weights="w")
    totals = (new.u * new.w).groupby([new.scenario, new.t]).transform("sum")
    np.testing.assert_allclose(totals, frame.mass, rtol=1e-12)


def test_a_globe_with_land_left_out_or_empty(correct):
    frame = globe().q.assign_coords(size=globe_area()).to_dataframe().reset_index()
    frame.loc[frame.lon == 90, "q"] = np.nan
    frame = frame[(frame.lat > -70) | (frame.lon > 100)]
    new = correct(frame, var="q")
    assert_held(*((f.q * f["size"]).groupby(f.time).sum() for f in (new, frame)))
    assert new.q[new.lon == 90].isna().all()


def test_scattered_points_need_their_sizes(correct):
    frame = LONG.assign(y=np.tile([5, 3, 4, 1, 2], 4))
    with pytest.raises(pg.InputError, match="--weights"):
        correct(frame, var="u")
    new = correct(frame.assign(area=1 + frame.x))
    assert_held(new.u.to_numpy().reshape(4, 5) @ (1 + X), U @ (1 + X))


@pytest.mark.parametrize("header", ["{}", "x={}", "u_{}", "u-{}"])
def test_wide_with_a_row_for_each_time(correct, header):
    frame = pd.DataFrame(U, pd.Index(range(4), name="Time"), [header.format(x) for x in X])
    assert_conserved(correct(frame, index=True, var="u").iloc[:, 1:])


@pytest.mark.parametrize("header", ["t={}", "day-{}"])
def test_wide_with_a_column_for_each_time(correct, header):
    frame = pd.DataFrame(U.T, pd.Index(X, name="x"), [header.format(t) for t in range(4)])
    assert_conserved(correct(frame, index=True).iloc[:, 1:].T)


@pytest.mark.parametrize("header", ["", "0,1,2,3,4", "u0,u1,u2,u3,u4"])
def test_a_matrix_of_numbered_cells(rewrite, header):
    data = io.BytesIO()
    np.savetxt(data, U, delimiter=",", header=header, comments="")
    new = np.loadtxt(io.BytesIO(rewrite(data.getvalue())), delimiter=",", skiprows=1 if header else 0)
    assert_held(new.sum(1), U.sum(1))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_spreadsheet_keeps_its_dress(rewrite, encoding):
    body = LONG.assign(note="007").to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n")
    text = '"Température\r\nde la cuve";;;\r\n\r\n' + body.replace("\r\n1,0;0,0", "\r\n;;;\r\n1,0;0,0")
    new = rewrite(text.encode(encoding), var="U")
    assert new.startswith(text[:60].encode(encoding))
    old_rows, new_rows = ([line.split(";") for line in t.split("\r\n")] for t in (text, new.decode(encoding)))
    assert [row[:2] + row[3:] for row in new_rows] == [row[:2] + row[3:] for row in old_rows]
    assert_conserved([float(row[2].replace(",", ".")) for row in new_rows if row[-1] == "007"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (pd.concat([LONG, LONG[3:4].assign(u=9)]).to_csv(index=False), "line 22 has the same t, x"),
        (LONG.to_csv(index=False).replace(str(U[1, 0]), "oops"), "line 7: 'oops'"),
        (LONG.to_csv(index=False, header=False), "no header"),
        (
            pd.DataFrame([np.arange(5) / 4, *np.sort(U)]).to_csv(index=False, header=False),
            "positions or values",
        ),
        (
            pd.concat([LONG.assign(x=LONG.x + LONG.t / 97 + k, t=LONG.t + 9 * k) for k in (0, 1)]).to_csv(),
            "same grid",
        ),
    ],
    ids=["repeated row", "text", "no header", "a ramp or a header", "moving grid"],
)
def test_an_unclear_table_is_refused(rewrite, text, message):
    with pytest.raises(pg.InputError, match=message):
        rewrite(text.encode())
