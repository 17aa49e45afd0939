import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from pdeguard.conservation import Bounds, Integral, conserve
from pdeguard.conservation.error_model import ErrorModel
from pdeguard.conservation.nn import Conserving, Total
from pdeguard.errors import InputError

AREA = 1e10 * torch.linspace(1, 2, 16, dtype=torch.float64)
MEAN = torch.tensor([1e5, 5e-3, 5e-3, 1e-3])  # pressure, moisture on two levels, evaporation less rain
STD = torch.tensor([1e3, 4e-3, 2e-3, 1e-4])


class Step(nn.Module):
    def __init__(self, channels=4):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Conv1d(channels, channels, 3, padding=1)

    def forward(self, z):
        return self.net(z)


def draw(*shape, seed=0, dtype=torch.float32):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def physical(z):
    return z.double() * STD[:, None] + MEAN[:, None]


def air(u):
    return (AREA * u[:, :1]).expand(-1, 2, -1) / 2


def water(u):
    return (air(u) * u[:, 1:3]).sum((1, 2))


def added(before, after):
    return after[:, 3] @ AREA


def atmosphere(lower=0.0, **options):
    moisture = Total(air, channels=slice(1, 3), change=added, lower=lower)
    return Conserving(Step(), Total(AREA, channels=0, change=added), moisture, mean=MEAN, std=STD, **options)


def assert_budgets(z, following):
    before, after = physical(z), physical(following)
    torch.testing.assert_close(water(after), water(before) + added(before, after), rtol=1e-7, atol=0)
    dry_before, dry_after = (u[:, 0] @ AREA - water(u) for u in (before, after))
    torch.testing.assert_close(dry_after, dry_before, rtol=1e-8, atol=0)


@given(st.integers(0, 999), st.sampled_from([None, 0.0]), st.booleans())
def test_matches_conserve(seed, lower, learned):
    z, model = draw(12, 4, 16, seed=seed, dtype=torch.float64), Step().double()
    errors = ErrorModel.fit(model(z), z) if learned else None
    laws = [Integral(weights=AREA, total=z @ AREA)] + ([] if lower is None else [Bounds(lower)])
    expected = conserve(errors(model(z)), *laws).mean if learned else conserve(model(z), *laws)
    torch.testing.assert_close(Conserving(model, Total(AREA, lower=lower), prior=errors)(z), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [True, False])
def test_dry_air_and_water_hold_in_mixed_precision(dtype, autocast):
    step, z = atmosphere().eval().to(torch.float32 if autocast else dtype), 2 * draw(3, 4, 16) - 1.2
    with torch.autocast("cpu", dtype, enabled=autocast):
        following = step(z)
    assert following.dtype == torch.float32
    assert_budgets(z, following)


def test_bounds_hold_after_the_users_own_float32_scaling():
    z, output = draw(8, 4, 16) - 1.2, 6 * draw(8, 4, 16, seed=1) - 4
    following = atmosphere().eval().correct(z, output)
    moisture = (following * STD[:, None] + MEAN[:, None])[:, 1:3]
    assert 0 <= moisture.min() < 1e-8
    assert torch.equal(following[:, 3], output[:, 3])
    assert_budgets(z, following)


def test_a_channel_that_is_dry_everywhere_is_feasible():
    step = Conserving(Step(), Total(AREA, lower=0), mean=MEAN, std=STD).eval()
    dry = physical(step((-MEAN / STD)[None, :, None].expand(1, 4, 16)))
    assert ((dry >= 0) & (dry < 1e-6 * MEAN[:, None])).all()


def test_levels_land_and_extra_input_channels():
    weights, z = draw(3, 5, 6).double(), draw(2, 3, 3, 5, 6, seed=1)
    weights[:, 0] = 0
    z[..., 0, :] = torch.nan
    mean, std = 1 + draw(3, 3), 1 + draw(3, 3, seed=2)
    law = Total(weights, channels=[1, 0])
    step = Conserving(nn.Identity(), law, mean=mean[:2], std=2 * std[:2], input_mean=mean, input_std=std)
    following = step.eval().correct(z, z[:, :2])
    before = (weights * (z * std[..., None, None] + mean[..., None, None])).nansum((2, 3, 4))
    after = (weights * (following * 2 * std[:2, :, None, None] + mean[:2, :, None, None])).nansum((2, 3, 4))
    torch.testing.assert_close(after, before[:, :2], rtol=1e-7, atol=0)
    assert torch.equal(following.isnan(), z[:, :2].isnan())


def test_variance_steers_the_correction():
    z, variance = draw(2, 1, 16), torch.eye(16)[3:4]
    step = Conserving(nn.Identity(), Total(value=lambda before, after: before.sum(-1) + 1), prior=variance)
    torch.testing.assert_close(step(z), z + variance)
    torch.testing.assert_close(step.correct(z, z, variance.roll(1)), z + variance.roll(1))


def test_a_leak_below_float32_rounding_does_not_add_up():
    step, first = Conserving(nn.Identity(), Total()).eval(), 1 + draw(1, 1, 1024)
    z = first
    for i in range(400):
        leaky = z.clone()
        leaky[..., i] -= 5e-5  # spread over all cells, it is under half of their spacing
        z = step.correct(z, leaky)
    assert abs(z.double().sum() / first.double().sum() - 1) < 2e-8  # plain rounding leaves 1.3e-5


@pytest.mark.parametrize("lower", [None, 0.0])
def test_gradients_match_finite_differences(lower):
    z, output = draw(1, 4, 16, dtype=torch.float64), 4 * draw(1, 4, 16, seed=1, dtype=torch.float64) - 2.2
    inputs = z.requires_grad_(), output.requires_grad_()
    assert torch.autograd.gradcheck(atmosphere(lower).correct, inputs, fast_mode=True, eps=1e-5, atol=1e-6)


@pytest.mark.parametrize("fault", ["beyond the bound", "NaN"])
def test_an_infeasible_sample_is_counted_in_training_and_refused_in_evaluation(fault):
    step, z, output = Conserving(Step(), Total(AREA, lower=0)), draw(3, 4, 16), draw(3, 4, 16, seed=1)
    expected = step.correct(z, output)
    if fault == "NaN":
        output[1, 2, 5] = torch.nan
    else:
        z[1] *= -1
    with pytest.warns(RuntimeWarning, match="1 of 3 samples"):
        following = step.correct(z, output.requires_grad_())
    following.square().sum().backward()
    assert step.infeasible == 1 and following.isfinite().all() and output.grad.isfinite().all()
    torch.testing.assert_close(following[::2], expected[::2])
    with pytest.raises(InputError, match=f"Sample 1 needs .* {'NaN' if fault == 'NaN' else 'bounds is 0'}"):
        step.eval().correct(z, output)


@pytest.mark.parametrize("way", ["to_empty", "to_empty by module", "built on meta", "assign", "cast by hand"])
def test_constants_outlive_each_way_of_loading_a_model(way):
    def build():
        errors = ErrorModel(**fitted.state_dict())
        return Conserving(Step(), Total(AREA, lower=0, upper=2e5), mean=MEAN, std=STD, prior=errors).eval()

    fitted, z = ErrorModel.fit(draw(12, 4, 16), draw(12, 4, 16, seed=1)), draw(2, 4, 16)
    saved, expected = build().state_dict(), build()(z)
    with torch.device("meta" if way == "built on meta" else "cpu"):
        step = build()
    if way == "cast by hand":  # as FSDP's mixed precision does
        for buffer in [*step.laws.buffers(), *step.buffers(recurse=False)]:
            buffer.data = buffer.half()
    elif way != "assign":
        for module in step.to("meta").modules() if way == "to_empty by module" else [step.to("meta")]:
            module.to_empty(device="cpu", recurse=way != "to_empty by module")
    (step.to("meta") if way == "assign" else step).load_state_dict(saved, assign=way == "assign")
    assert torch.equal(step(z), expected) and step.infeasible == 0


def test_weights_with_no_values_are_refused():
    with torch.device("meta"), pytest.raises(InputError, match="meta device"):
        Total(torch.ones(16))


def test_constants_keep_their_type_and_stay_out_of_checkpoints():
    step = atmosphere().half()
    assert {step.mean.dtype, step.totals[0].sizes.dtype} == {torch.float64}
    assert list(step.state_dict()) == ["model.net.weight", "model.net.bias"]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Conserving(Step()), "one or more laws"),
        (lambda: Conserving(Step(), Total(AREA[:5])), "weights"),
        (lambda: Conserving(Step(), Total(np.ones((2, 4, 16)))), "first axis is the batch"),
        (lambda: Conserving(Step(), Total(lambda u: AREA)), r"\(2, \*summed axes\)"),
        (lambda: Conserving(Step(), Total(AREA * np.nan)), "NaN"),
        (lambda: Conserving(Step(), Total(channels=4)), "length 4"),
        (lambda: Conserving(Step(), Total(channels=[1, -3])), "no repeat"),
        (lambda: Conserving(Step(), Total(channels="q")), "is a tensor"),
        (lambda: Conserving(Step(), Total(channels=1.5)), "an index, a name"),
        (lambda: Conserving(Step(), AREA), "Expected a law"),
        (lambda: Conserving(Step(), Total(change=lambda after: 0.0)), "too few arguments"),
        (lambda: Conserving(Step(), Total(change=lambda before, after, sun: sun)), "sun=..."),
        (lambda: Conserving(Step(), Total(), channel_axis=0), "after the batch"),
        (lambda: Conserving(Step(), Total(), mean={"q": 1.0}), "is a dictionary"),
        (lambda: Conserving(Step(), Total(value=1.0)), "must be a function"),
        (lambda: Conserving(Step(), Total(change=lambda *_: torch.ones(4))), "change"),
        (lambda: Conserving(Step(), Total(), std=[1, 0, 1, 1]), "1 zero or negative"),
        (lambda: Conserving(Step(), Total(), mean=MEAN[:3]), "mean"),
        (lambda: Conserving(nn.Conv1d(4, 2, 1), Total()), "`channels` that both have"),
        (lambda: Conserving(nn.GRU(16, 16), Total()), "tuple"),
    ],
)
def test_refuses(build, message):
    with pytest.raises(InputError, match=message):
        build()(draw(2, 4, 16))
