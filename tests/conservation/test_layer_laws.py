"""The layer with several laws, with any layout of its state, and with forcing."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import pdeguard as pg

AREA = torch.linspace(1, 2, 24, dtype=torch.float64).reshape(4, 6)
MEAN, STD = torch.tensor([1.0, -2.0, 5.0]).double(), torch.tensor([0.5, 3.0, 2.0]).double()


def draw(*shape, seed=0):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def correct(laws, state, output, **options):
    return pg.Conserving(nn.Identity(), *laws, **options).eval().correct(state, output)


def physical(z):
    return z * STD[:, None, None] + MEAN[:, None, None]


def row(weights, channels):
    """One equation over three channels, spelt out."""
    full = torch.zeros(3, 4, 6, dtype=torch.float64)
    full[channels] = weights
    return full.flatten()


@given(st.integers(0, 999), st.booleans())
def test_laws_that_share_channels_give_the_dense_update(seed, general):
    z, output, variance = draw(2, 3, 4, 6, seed=seed), draw(2, 3, 4, 6, seed=seed + 1), 0.1 + draw(3, 4, 6)
    across, moment, local = draw(2, 4, 6, seed=2), draw(4, 6, seed=3), draw(2, 72, seed=4)
    laws = [pg.Total(AREA, channels=[0, 1]), pg.Total(moment, channels=1), pg.Total(across, channels=[2, 1])]
    matrix = torch.stack([row(AREA, 0), row(AREA, 1), row(moment, 1), row(across, [2, 1])])
    totals = physical(z).flatten(1) @ matrix.T
    if general:
        laws.append(pg.Linear(local, 3.0))
        matrix, totals = torch.cat([matrix, local]), torch.cat([totals, torch.full((2, 2), 3.0)], 1)
    u, gain = physical(output).flatten(1), (variance * STD[:, None, None] ** 2).flatten() * matrix
    expected = u - torch.linalg.solve(gain @ matrix.T, (u @ matrix.T - totals).T).T @ gain
    assert_close(physical(correct(laws, z, output, mean=MEAN, std=STD, prior=variance)).flatten(1), expected)


def test_a_law_on_some_channels_with_totals_and_bounds_on_all():
    z, output, matrix = draw(2, 3, 4, 6), 2 * draw(2, 3, 4, 6, seed=1) - 0.5, draw(3, 48, seed=2) - 0.5
    laws = pg.OnChannels([2, 0], pg.Linear(matrix)), pg.Total(AREA), pg.Bounds(0, 1)
    found = correct(laws, z, output, prior=1.0)
    for channels, local in (([2, 0], [pg.Linear(matrix)]), ([1], [])):
        total = pg.Integral(weights=AREA, total=(AREA * z[:, channels]).sum((2, 3)))
        expected = pg.conserve(pg.Gaussian(output[:, channels], 1.0), *local, total, pg.Bounds(0, 1))
        assert_close(found[:, channels], expected.mean)


def test_a_law_on_one_channel_sees_no_channel_axis():
    z, output = draw(2, 3, 4, 6), draw(2, 3, 4, 6, seed=1)
    energy = pg.OnChannels(
        1, lambda b, _: pg.Invariant.quadratic(weights=AREA, total=(AREA * b[:, 1] ** 2).sum((1, 2)))
    )
    found = correct([energy, pg.Total(AREA, channels=1, lower=0)], z, output)
    for power in (1, 2):
        assert_close(*[(AREA * u[:, 1] ** power).sum((1, 2)) for u in (found, z)])
    assert torch.equal(found[:, ::2], output[:, ::2])


def test_bounds_alone_clip_in_physical_units():
    output = (6 * draw(2, 3, 4, 6) - 3).float()
    found = correct([pg.Bounds(0, 4)], output, output, mean=MEAN, std=STD)
    assert_close(physical(found), physical(output).clamp(0, 4), atol=1e-5, rtol=0)
    assert physical(found).min() >= 0 and physical(found).max() <= 4


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("dtype", "drift"), [(torch.float64, 1e-12), (torch.float32, 1e-7)])
def test_laws_that_weigh_by_each_other_hold_together(order, dtype, drift):
    def budgets(u):
        return torch.stack([u[:, 0].double() * (1 - u[:, 1].double()), u[:, 0].double() * u[:, 1]]).sum(
            (2, 3)
        )

    laws = [pg.Total(lambda u: 1 - u[:, 1], channels=0), pg.Total(lambda u: u[:, 0], channels=1, lower=0)]
    step = pg.Conserving(lambda u: u * torch.tensor([1.0, 1.05])[:, None, None], *laws[::order])
    u = first = (torch.tensor([1e5, 3e-3])[:, None, None] * (1 + draw(2, 2, 8, 8))).to(dtype)
    for _ in range(10):
        u = step(u)
    assert_close(budgets(u), budgets(first), rtol=drift, atol=0)


def test_the_gradient_passes_through_all_the_sweeps():
    laws = pg.Total(lambda u: 1 - u[:, 1] / 9, channels=0), pg.Total(lambda u: 1 + u[:, 0] / 9, channels=1)
    inputs = draw(1, 2, 5).requires_grad_(), draw(1, 2, 5, seed=1).requires_grad_()
    assert torch.autograd.gradcheck(lambda *both: correct(laws, *both), inputs, fast_mode=True)


def test_a_change_that_reads_its_own_channel_holds_for_the_result_or_is_an_error():
    def decay(rate):
        return [pg.Total(change=lambda before, after: -rate * after.sum(-1))]

    z = draw(2, 1, 8)
    assert_close(correct(decay(0.3), z, 2 * z).sum(-1), z.sum(-1) / 1.3)
    with pytest.raises(pg.InputError, match="still misses a law"):
        correct(decay(3.0), z, 2 * z)
    step = pg.Conserving(nn.Identity(), *decay(3.0)).train()
    with pytest.warns(RuntimeWarning, match="2 of 2 samples"):
        assert step.correct(z, 2 * z).isfinite().all()


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("as_law", [False, True])
def test_a_bound_follows_a_channel_that_a_later_law_corrects(scaled, as_law):
    scales = {"mean": [0.2, 0.5], "std": [0.5, 2.0]} if scaled else {"mean": [0.0, 0.0], "std": [1.0, 1.0]}
    mean, std = (torch.tensor(values)[:, None] for values in scales.values())
    rain = draw(3, 1, 20).float()
    z, output = ((u - mean) / std for u in (torch.cat([rain / 9, rain], 1), 4 * draw(3, 2, 20).float() - 1))
    snow = [pg.Total(channels=0, lower=0, upper=lambda after: after[:, 1])]
    if as_law:
        snow = [
            pg.Total(channels=0, lower=0),
            pg.OnChannels(0, lambda _, after: pg.Bounds(upper=after[:, 1])),
        ]
    found = (
        correct([*snow, pg.Total(channels=1, lower=0)], z, output, **scales if scaled else {}) * std + mean
    )
    assert (found[:, 0] - found[:, 1]).max() <= 1e-7 * scaled and (found[:, 0] > found[:, 1] - 1e-5).any()
    assert_close(found.sum(-1), (z * std + mean).sum(-1))


def test_laws_that_contradict_each_other_give_the_numbers():
    z = draw(2, 1, 4, 6)
    with pytest.raises(pg.InputError, match=r"Sample 0 needs \d"):
        correct([pg.Total(), pg.Total(change=lambda *_: 1.0)], z, z)
    with pytest.raises(pg.InputError, match=r"sample 0, on channels \[0\]\. .*\d"):
        correct([pg.Linear(np.ones((1, 24)), -1.0), pg.Bounds(0)], z, z)


@pytest.mark.parametrize("flow", [False, True])
def test_totals_that_a_law_implies_need_agree_with_it_only_to_the_rounding_of_a_scaled_state(flow):
    law = pg.DivergenceFree(range(4), range(6), stencil="staggered") if flow else pg.Fractions(axis=1)
    first, scales = pg.conserve(draw(2, 2, 4, 6), law), {"mean": 0.3, "std": 0.7}
    z = ((first - 0.3) / 0.7).float()
    for seed in range(1, 5):
        z = correct([law, pg.Total()], z, z + draw(2, 2, 4, 6, seed=seed).float() / 9, **scales)
    u = 0.3 + 0.7 * z.double()
    assert_close(u, pg.conserve(u, law), atol=1e-6, rtol=0)
    assert_close(u.mean((2, 3)), first.mean((2, 3)), atol=1e-6, rtol=0)


def test_fixed_values_go_with_a_law_on_other_channels():
    flow, inlet = pg.DivergenceFree(range(4), range(6), stencil="staggered", boundary="open"), AREA < 1.2
    z, output = draw(2, 3, 4, 6), draw(2, 3, 4, 6, seed=1)
    laws = pg.OnChannels([1, 0], flow), pg.OnChannels([0, 2], pg.Fixed(0.5, inlet))
    found, u = physical(correct(laws, z, output, mean=MEAN, std=STD)), physical(output)
    mask = torch.stack([torch.zeros_like(inlet), inlet])
    assert_close(found[:, [1, 0]], pg.conserve(u[:, [1, 0]], flow, pg.Fixed(0.5, mask)))
    assert_close(found[:, 2], u[:, 2].masked_fill(inlet, 0.5))
    named = correct([pg.Fixed(0.5, inlet)], *[{"a": x[:, 0], "b": x[:, 1:]} for x in (z, output)])
    assert_close(named["b"], output[:, 1:].masked_fill(inlet, 0.5))


@pytest.mark.parametrize("scales", [{}, {"mean": MEAN.abs(), "std": STD}])
@pytest.mark.parametrize("value", [0.0, 0.7])
def test_a_fixed_value_may_lie_on_a_bound(scales, value):
    z, output, edge = 1 + draw(2, 3, 4, 6).float(), 4 * draw(2, 3, 4, 6, seed=1).float() - 2, AREA < 1.2
    found = correct([pg.Fixed(value, edge), pg.Total(AREA, lower=value)], z, output, **scales)
    before, u = (x * STD[:, None, None] + MEAN.abs()[:, None, None] if scales else x for x in (z, found))
    assert u.double().min() >= value and u[:, :, edge].max() < value + 1e-5
    assert_close((AREA * u).sum((2, 3)), (AREA * before).sum((2, 3)), rtol=1e-6, atol=0)
    with pytest.raises(pg.InputError, match="no room"):
        correct([pg.Fixed(value - 0.01, edge), pg.Bounds(value)], z, output, **scales)


def test_fixed_values_are_in_the_layout_of_the_model_and_follow_the_result():
    z, output, edge = draw(2, 3, 3, 3), draw(2, 3, 3, 3, seed=1), torch.zeros(1, 3, 3, 3).bool()
    edge[:, 0] = True
    found = correct([lambda before, after: pg.Fixed(before, edge)], z, output, channel_axis=-1)
    assert_close(found, torch.where(edge, z, output))
    copied = pg.OnChannels(0, lambda before, after: pg.Fixed(after[:, 1], edge[0, :, :, 0]))
    found = correct([copied, pg.Total(channels=1)], z, output)
    assert_close(found[:, 0, 0], found[:, 1, 0])


@pytest.mark.parametrize(
    "law",
    [pg.Fractions(axis=-1), pg.Ordered(0, 1, axis=-1), pg.DivergenceFree(range(4), range(6), period=(4, 6))],
)
def test_a_law_must_find_its_channels_where_the_layer_has_put_them(law):
    z = draw(3, 2, 4, 6, 2)  # (batch, time, y, x, channel)
    with pytest.raises(pg.InputError, match=r"takes axis [24] of that for its channels"):
        correct([law], z, z, channel_axis=-1)
    assert_close(correct([pg.Fractions(axis=1)], z, z, channel_axis=-1), z / z.sum(-1, keepdim=True))


def test_general_laws_on_overlapping_channels_are_refused():
    law, z = pg.Linear(np.ones((1, 48))), draw(2, 3, 4, 6)
    with pytest.raises(pg.InputError, match="same list of channels"):
        correct([pg.OnChannels([0, 1], law), pg.OnChannels([1, 2], law)], z, z)


@pytest.mark.parametrize("prior", ["none", "variances", "errors"])
def test_channels_last_is_channels_first_transposed(prior):
    def run(arrange, axis):
        options = {"prior": {"none": None, "variances": [1.0, 2.0, 3.0]}.get(prior)}
        if prior == "errors":
            options["prior"] = errors = pg.ErrorModel.fit(
                arrange(draw(9, 3, 4, 6)), arrange(draw(9, 3, 4, 6, seed=1))
            )
            errors.gain.zero_(), errors.offset.zero_(), errors.factor.zero_(), errors.state.zero_()
            (
                errors.diagonal.copy_(arrange(1 + draw(1, 3, 4, 6))[0]),
                errors.bias.copy_(arrange(draw(1, 3, 4, 6))[0]),
            )
        laws = (
            pg.Total(AREA, channels=[0], change=lambda _, after: after.select(axis, 2).mean((1, 2))),
            pg.Total(lambda u: 200 + u.narrow(axis, 0, 2), channels=[1, 2]),
        )
        z, output = arrange(draw(2, 3, 4, 6)), arrange(draw(2, 3, 4, 6, seed=1))
        return correct(laws, z, output, mean=MEAN, std=10 * STD, channel_axis=axis, **options).movedim(
            axis, 1
        )

    assert_close(run(lambda z: z.movedim(1, -1), -1), run(lambda z: z, 1))


@pytest.mark.parametrize("shape", [(2, 16, 16, 2), (2, 64, 1), (2, 8, 8, 1, 1), (2, 1, 16, 16, 3)])
def test_channels_that_may_come_last_are_asked_about(shape):
    z, grid = draw(*shape), tuple(range(1, len(shape) - 1))
    for law in (pg.Total(), pg.OnChannels(0, pg.Bounds(lower=0))):
        with pytest.raises(pg.InputError, match="channel_axis=-1"):
            correct([law], z, 2 * z)
    assert_close(correct([pg.Total()], z, z**2, channel_axis=-1).sum(grid), z.sum(grid))


@pytest.mark.parametrize("shape", [(2, 2, 16, 8), (2, 20, 8, 8), (2, 1, 64), (2, 3, 8, 8, 4)])
def test_channels_that_plainly_come_first_are_not(shape):
    z = draw(*shape)
    assert_close(correct([pg.Total()], z, z**2).flatten(2).sum(2), z.flatten(2).sum(2))


def test_named_fields_are_corrected_as_channels_are():
    def named(z):
        return {"p": z[:, 0], "q": z[:, 1:], "time": "noon"}

    z, output = draw(2, 3, 4, 6), draw(2, 3, 4, 6, seed=1)
    laws = (
        pg.Total(AREA, channels=0),
        pg.Total(lambda u: u[:, :1].expand(-1, 2, 4, 6), channels=[1, 2], lower=-1),
    )
    expected = correct(laws, z, output, mean=MEAN, std=STD)
    laws = (
        pg.Total(AREA, channels="p"),
        pg.Total(lambda u: u["p"][:, None].expand(-1, 2, 4, 6), channels="q", lower=-1),
    )
    scales = [{"p": x[0], "q": x[1:]} for x in (MEAN, STD)]
    found = correct(laws, named(z), named(output), mean=scales[0], std=scales[1])
    assert_close(torch.cat([found["p"][:, None], found["q"]], 1), expected)
    assert found["time"] == "noon"


def test_a_model_may_take_its_fields_as_keywords():
    fields, matrix = {"u": draw(2, 4, 6), "v": draw(2, 4, 6, seed=1), "h": draw(2, 5)}, draw(1, 48)
    laws = pg.Total(), pg.OnChannels(["v", "u"], pg.Linear(matrix))
    found = pg.Conserving(lambda u, v, h: {"u": v, "v": u * v, "h": h**2}, *laws)(**fields)
    assert_close(*[{name: x.flatten(1).sum(1) for name, x in state.items()} for state in (found, fields)])
    assert (torch.stack([found["v"], found["u"]], 1).flatten(1) @ matrix.T).abs().max() < 1e-10


@pytest.mark.parametrize(
    ("law", "options", "message"),
    [
        (pg.Total(channels="rian"), {}, "Did you mean 'rain'"),
        (pg.Total(channels=0), {}, "Choose from: rain, snow"),
        (pg.Total(channels=["rain", "snow"]), {}, "one shape"),
        (pg.Monotone(), {}, "Say which the Monotone is for"),
        (pg.Total(), {"mean": {"rain": 1.0}}, r"lacks \['snow'\]"),
        (pg.Total(), {"std": [1.0, 2.0]}, "must be a dictionary"),
    ],
)
def test_refuses_named_fields(law, options, message):
    fields = {"rain": draw(2, 4), "snow": draw(2, 5)}
    with pytest.raises(pg.InputError, match=message):
        correct([law], fields, fields, **options)


class Forced(nn.Module):
    def forward(self, u, land=None, sun=None):
        return u**2


@pytest.mark.parametrize(
    "call",
    [
        lambda step, z, sun: step(Forced())(z, None, sun),
        lambda step, z, sun: step(Forced())(sun=sun, u=z),
        lambda step, z, sun: step(nn.Tanh())(x=z, y=None, sun=sun),
        lambda step, z, sun: step(lambda *args: args[0] ** 2)(z, sun),
        lambda step, z, sun: step(lambda **batch: batch["x"] ** 2)(sun=sun, x=z),
        lambda step, z, sun: step(Forced()).correct(z, z**2, sun=sun),
    ],
)
def test_a_budget_reads_forcing(call):
    law = pg.Total(change=lambda before, after, sun, dt=0.5: dt * sun)
    z, sun = draw(2, 1, 8), draw(2, seed=1)
    assert_close(call(lambda model: pg.Conserving(model, law), z, sun).sum((1, 2)), z.sum((1, 2)) + sun / 2)


def test_laws_that_do_not_read_the_input_take_any():
    generator = pg.Conserving(nn.Embedding(9, 3), pg.Bounds(lower=0), mean=MEAN, std=STD)
    assert (generator(torch.arange(9)) * STD + MEAN).min() >= 0


def test_a_keyword_that_nothing_takes_is_not_dropped():
    with pytest.raises(TypeError, match="snu"):
        pg.Conserving(Forced(), pg.Total())(draw(2, 1, 8), snu=1.0)


@pytest.mark.filterwarnings("ignore")  # neuraloperator warns of the keywords that its own Trainer passes
def test_trains_and_resumes_in_the_trainer_of_neuraloperator(tmp_path):
    neuralop = pytest.importorskip("neuralop")

    def build():
        return pg.Conserving(neuralop.FNO((4,), 1, 1, hidden_channels=4, n_layers=1), pg.Total(lower=0))

    def train(step, **options):
        optimiser = torch.optim.Adam(step.parameters(), 1e-2)
        schedule = torch.optim.lr_scheduler.StepLR(optimiser, 10)
        trainer = neuralop.Trainer(model=step, n_epochs=2)
        trainer.train(loader, {"test": loader}, optimiser, schedule, **options)
        return step

    x = draw(4, 1, 16).float()
    loader = torch.utils.data.DataLoader([{"x": u, "y": u.roll(1)} for u in x], batch_size=2)
    untrained = (step := build())(x)
    trained = train(step, save_every=1, save_dir=tmp_path)(x)
    assert not torch.equal(trained, untrained)
    assert_close(trained.sum(-1), x.sum(-1))
    assert torch.equal(neuralop.training.load_training_state(tmp_path, "model", build())[0](x), trained)
    (fresh := build()).load_state_dict(step.state_dict())
    assert torch.equal(fresh(x), trained)
