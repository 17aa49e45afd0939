import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import pdeguard as pg

G, CP, LV, DT = 9.80665, 1004.6, 2.5e6, 21600
AK, BK = torch.tensor([[100, 2e4, 9e3, 0], [0, 0.1, 0.7, 1]], dtype=torch.float64)
AREA = torch.linspace(-1.2, 1.2, 4, dtype=torch.float64).cos()[:, None]
HEIGHT = torch.linspace(0, 2e4, 24, dtype=torch.float64).reshape(4, 6)
LEVELS = {"q": 3, "T": 3, "u": 3}
TYPICAL = {"ps": 1e5, "q": 3e-3, "T": 260, "u": 20, "rain": 3e-5, "latent": 80, "out": 320}
SPREAD = {"ps": 0.02, "T": 0.05, "q": 0.1}
NAMES = {
    "pressure": "ps", "water": "q", "precipitation": "rain", "evaporation": {"latent": 1 / LV},
    "temperature": "T", "winds": ["u"], "heating": {"sun": 1, "latent": 1, "out": -1},
}  # fmt: skip


def atmosphere(ak=AK, bk=BK, **options):
    return pg.Atmosphere(AREA, ak, bk, **{"timestep": DT, "surface_geopotential": HEIGHT} | NAMES | options)


def step(seed=0, dtype=torch.float64, wetter=1.0):
    """Two states, the second with some negative water and rain, and the sun."""
    random = torch.Generator().manual_seed(seed)

    def state():
        shapes = {name: (2, LEVELS[name], 4, 6) if name in LEVELS else (2, 4, 6) for name in TYPICAL}
        noise = {name: torch.randn(shape, generator=random) for name, shape in shapes.items()}
        return {
            name: (TYPICAL[name] * (1 + SPREAD.get(name, 0.2) * x)).to(dtype) for name, x in noise.items()
        }

    before, after = state(), state()
    after["q"] *= wetter
    after["q"][..., 0, 0] *= -1
    after["rain"][:, 0] *= -1
    return before, after, torch.full((2, 4, 6), 240.0, dtype=dtype)


def mean(field):
    return (AREA * field.double()).sum((-2, -1)) / AREA.sum() / 6


def thickness(state):
    return (AK[:, None, None] + BK[:, None, None] * state["ps"][:, None]).diff(dim=1)


def totals(state):
    state = {name: field.double() for name, field in state.items()}
    water = mean((thickness(state) * state["q"]).sum(1))
    specific = CP * state["T"] + LV * state["q"] + state["u"] ** 2 / 2 + HEIGHT
    return torch.stack([mean(state["ps"]) - water, water, mean((thickness(state) * specific).sum(1))])


def assert_closed(before, after, sun, tolerance):
    water, heat = mean(after["latent"]) / LV - mean(after["rain"]), mean(sun + after["latent"] - after["out"])
    sources = G * DT * torch.stack([0 * water, water, heat])
    assert_close(totals(after), totals(before) + sources, rtol=tolerance, atol=0)
    assert after["q"].min() >= 0 and after["rain"].min() >= 0


@given(st.integers(0, 999), st.sampled_from(["precipitation", "water"]), st.floats(0.5, 2), st.booleans())
def test_the_three_budgets_close(seed, adjust, wetter, single):
    before, after, sun = step(seed, torch.float32 if single else torch.float64, wetter)
    closed = atmosphere(adjust=adjust)(before, after, sun=sun)
    assert_closed(before, closed, sun, 3e-7 if single else 1e-12)
    assert closed["q"].dtype == sun.dtype and closed["u"] is after["u"]


def test_rain_closes_the_budget_until_there_is_none():
    before, after, sun = step()
    after["q"] = before["q"] * torch.tensor([0.99, 1.5])[:, None, None, None]
    after["ps"] = before["ps"] + 50
    closed = atmosphere()(before, after, sun=sun)
    assert_close(closed["q"][0], after["q"][0], rtol=1e-12, atol=0)
    assert closed["rain"][0].any() and not closed["rain"][1].any() and (closed["q"] < after["q"])[1].all()


def test_is_the_layer_with_the_same_budgets_written_out():
    def gained(before, after):
        return G * DT * (after["latent"] / LV - after["rain"]).mul(AREA).sum((1, 2))

    before, after, sun = step()
    after["rain"] = after["rain"].relu()
    laws = (
        pg.Total(AREA.expand(4, 6), channels="ps", change=gained),
        pg.Total(lambda state: AREA * thickness(state), channels="q", change=gained, lower=0),
    )
    expected = pg.Conserving(nn.Identity(), *laws).correct(before, after)
    closed = atmosphere(adjust="water")(before, after, sun=sun)
    assert_close(closed | {"T": after["T"]}, expected, rtol=1e-10, atol=0)


def test_levels_may_be_named_one_by_one_from_the_surface_up():
    def split(state):
        return state | {f"{name}{k}": state[name][:, k] for name in LEVELS for k in range(3)}

    before, after, sun = step()
    water, temperature, wind = ([f"{name}{k}" for k in (2, 1, 0)] for name in LEVELS)
    upwards = atmosphere(AK.flip(0), BK.flip(0), water=water, temperature=temperature, winds=[wind])
    found, expected = (
        upwards(split(before) | {"sun": sun}, split(after)),
        atmosphere()(before, after, sun=sun),
    )
    assert_close(
        *[{name: x[name] for name in ("ps", "rain", *water, *temperature)} for x in (found, split(expected))]
    )


CHANNELS = {
    "ps": 0,
    "q": slice(1, 4),
    "T": slice(4, 7),
    "u": slice(7, 10),
    "rain": 10,
    "latent": 11,
    "out": 12,
}
MEAN = torch.tensor([TYPICAL[name] for name in TYPICAL for _ in range(LEVELS.get(name, 1))])


def layer(*laws):
    names = {
        "pressure": 0,
        "precipitation": 10,
        "evaporation": {11: 1 / LV},
        "heating": {"sun": 1, 11: 1, 12: -1},
    }
    law = atmosphere(water=CHANNELS["q"], temperature=CHANNELS["T"], winds=[CHANNELS["u"]], **names)
    return pg.Conserving(nn.Identity(), law, *laws, mean=MEAN, std=MEAN / 4)


def standardised(state):
    u = torch.cat([field.reshape(2, -1, 4, 6) for field in state.values()], 1)
    return 4 * (u / MEAN[:, None, None] - 1)


def test_in_the_layer_it_reads_what_other_laws_have_corrected():
    before, after, sun = step(dtype=torch.float32)
    z = standardised(before)
    found = layer(pg.Total(channels=11)).eval().correct(z, standardised(after), sun=sun)
    start, closed = (
        {name: (x * (MEAN / 4)[:, None, None] + MEAN[:, None, None])[:, c] for name, c in CHANNELS.items()}
        for x in (z, found)
    )
    assert_closed(start, closed, sun, 1e-6)
    assert_close(closed["latent"].sum((1, 2)), start["latent"].sum((1, 2)))
    with pytest.raises(pg.InputError, match="no other law may"):
        layer(pg.Bounds(0)).correct(z, z, sun=sun)


@pytest.mark.parametrize("wetter", [0.9, 2.0])
def test_gradients_match_finite_differences(wetter):
    before, after, sun = step(wetter=wetter)
    inputs = [x.requires_grad_() for x in (standardised(before), standardised(after), sun)]
    assert torch.autograd.gradcheck(lambda z, y, sun: layer().correct(z, y, sun=sun), inputs, fast_mode=True)


def test_a_sample_with_nan_leaves_training_finite():
    before, after, sun = step()
    z, output = standardised(before), standardised(after)
    expected = layer().correct(z, output, sun=sun)
    output[1, 5, 2, 2] = torch.nan
    with pytest.warns(RuntimeWarning, match="1 of 2 samples"):
        found = layer().train().correct(z, output.requires_grad_(), sun=sun)
    found.square().sum().backward()
    assert found.isfinite().all() and output.grad.isfinite().all() and torch.equal(found[0], expected[0])


def test_a_leak_below_float32_rounding_does_not_add_up():
    closed = pg.Atmosphere(AREA, AK, BK, timestep=np.int64(DT), pressure="ps", water="q")
    state = first = step(dtype=torch.float32)[0]
    for i in range(96):
        leaky = state["ps"].flatten(1).index_add(1, torch.tensor([i % 24]), torch.full((2, 1), -0.05))
        state = closed(state, state | {"ps": leaky.reshape(2, 4, 6)})
    assert_close(totals(state)[0], totals(first)[0], rtol=3e-7, atol=0)  # plain rounding leaves 2e-6


@pytest.mark.parametrize(
    ("options", "scales", "message"),
    [
        ({"ak": BK, "bk": AK}, {}, "outside"),
        ({"ak": AK[1:], "bk": BK[1:]}, {}, "one more value than there are levels"),
        ({"ak": AK[1:]}, {}, "each interface"),
        ({"evaporation": None}, {}, "or neither"),
        ({"heating": None}, {}, "no heating"),
        ({"heating": "snu"}, {}, "Did you mean 'sun'"),
        ({"heating": ["sun", "out"]}, {}, "A flux is"),
        ({"timestep": 0}, {}, "seconds"),
        ({"temperature": "q"}, {}, "must differ"),
        ({"surface_geopotential": HEIGHT.T}, {}, "grid of the pressure"),
        ({"adjust": "water"}, {"rain": 86400}, "kg m⁻² s⁻¹"),
        ({}, {"ps": 0.01}, "in Pa"),
        ({}, {"out": torch.nan}, "NaN"),
    ],
)
def test_refuses(options, scales, message):
    *states, sun = step()
    with pytest.raises(pg.InputError, match=message):
        atmosphere(**options)(
            *[{name: x * scales.get(name, 1) for name, x in s.items()} for s in states], sun=sun
        )
