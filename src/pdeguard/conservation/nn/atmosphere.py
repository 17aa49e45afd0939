"""The global budgets of dry air, water and energy on hybrid levels, closed together.

Level k has the thickness Δp = Δa + Δb pₛ. With ⟨·⟩ the mean over the globe and Σ the sum over levels,

    water     W = ⟨Σ Δp q⟩                                      changes by g Δt ⟨E − P⟩,
    dry air   D = ⟨pₛ⟩ − W                                      does not change,
    energy    H = ⟨Σ Δp (cₚ T + L q + (u² + v²) / 2) + Φₛ pₛ⟩   changes by g Δt ⟨Q⟩.

The corrections are those of a plain array: pₛ + δ, s max(q, 0), r max(P, 0) and T + τ. Each budget is linear
in each of them, given the means ⟨x⟩ and ⟨pₛ x⟩ of each level. So one pass over the fields gives those means,
the four numbers follow in closed form, and one more pass applies them.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pdeguard.conservation.arrays import Array, require, settled
from pdeguard.conservation.buffers import KeepsPrecision
from pdeguard.errors import InputError, unknown

from .failures import Check, refuse, tracing
from .forcing import Forcing
from .globe import Globe
from .state import Channels, Fields, Key, State, as_channels, is_single, precision

__all__ = ["Atmosphere"]

GRAVITY = 9.80665  # g, m s⁻²
HEAT_CAPACITY = 1004.6  # cₚ of dry air, J kg⁻¹ K⁻¹
LATENT_HEAT = 2.5e6  # L of vaporisation, J kg⁻¹

Flux = Key | Mapping[Any, float]


class Atmosphere(KeepsPrecision):
    """Closes the budgets of dry air, water and energy over one step, and keeps water non-negative.

    Call it as `atmosphere(before, after, **forcing)`, or give it to `Conserving`. A field is an index of a
    channel or a name in a dictionary. A field on levels is a list or slice with one entry for each level, or
    one entry of shape (batch, level, *grid). A flux is a field of `after`, the name of a forcing argument or
    of a field that only `before` has, or a dictionary of those with their coefficients. It is the mean over
    the step.

    Args:
        area: Cell areas in any unit, which broadcast to the grid.
        ak, bk: The pressure at the K + 1 interfaces is ak + bk pₛ, with ak in Pa, in the order of the levels.
        timestep: Δt, in seconds.
        pressure: The field of the surface pressure pₛ, in Pa.
        water: The field on levels of the specific total water q, in kg/kg.
        precipitation: The field of P, in kg m⁻² s⁻¹. Without it and `evaporation`, water does not change.
        evaporation: The flux E, upwards, in kg m⁻² s⁻¹.
        temperature: The field on levels of T, in K. Without it, energy is left alone.
        heating: The flux Q into the atmosphere through its top and its surface, with latent heat, in W m⁻².
        winds: The fields on levels of u and v, in m/s. Without them, kinetic energy is left out.
        surface_geopotential: Φₛ, in m² s⁻², which broadcasts to the grid. Zero by default.
        adjust: What closes the water budget. `"precipitation"` scales that, and scales the water only where
            no rain at all would still leave too much. `"water"` always scales the water.
    """

    area: Tensor
    da: Tensor
    db: Tensor
    geopotential: Tensor | None

    def __init__(
        self,
        area: Array,
        ak: Array,
        bk: Array,
        *,
        timestep: float,
        pressure: Key,
        water: Channels,
        precipitation: Key | None = None,
        evaporation: Flux | None = None,
        temperature: Channels = None,
        heating: Flux | None = None,
        winds: Sequence[Channels] = (),
        surface_geopotential: Array = None,
        adjust: str = "precipitation",
    ) -> None:
        super().__init__()
        if adjust not in ("precipitation", "water"):
            raise unknown("`adjust`", str(adjust), ["precipitation", "water"])
        if (precipitation is None) != (evaporation is None):
            raise InputError("The water budget needs both `precipitation` and `evaporation`, or neither.")
        if (temperature is None) != (heating is None):
            raise InputError("The energy budget needs `temperature` and `heating`. For no heating, give {}.")
        if not isinstance(timestep, float | Real) or not 0 < timestep < float("inf"):
            raise InputError(f"`timestep` must be a positive number of seconds, but is {timestep!r}.")
        if isinstance(winds, str | slice):
            raise InputError(
                "`winds` is a list with a field on levels for each component, such as ['u', 'v']."
            )
        self.timestep, self.adjust = float(timestep), adjust
        self.pressure, self.water, self.temperature, self.precipitation = (
            as_channels(field) for field in (pressure, water, temperature, precipitation)
        )
        if not is_single(self.pressure) or not (precipitation is None or is_single(self.precipitation)):
            raise InputError("`pressure` and `precipitation` are each one index or one name.")
        self.winds = [as_channels(wind) for wind in winds]
        self.evaporation, self.heating = _as_flux(evaporation), _as_flux(heating)
        self.names = [key for key in (*self.evaporation, *self.heating) if isinstance(key, str)]
        self.constant("area", area, "area")
        self.constant("geopotential", surface_geopotential, "surface_geopotential")
        require(self.area >= 0, "area", "negative")
        require(self.area.any(), "area.sum()", "zero")
        self.constant("da", ak, "ak")
        self.constant("db", bk, "bk")
        self.da, self.db = _thicknesses(self.da, self.db.to(self.da.device))

    def forward(self, before: Fields, after: Fields, /, **forcing: Any) -> Fields:
        """`after` with its budgets closed, in its own layout.

        Args:
            before, after: The states on either side of the step, in the units above. Each is a tensor of
                shape (batch, channel, *grid), or a dictionary of fields with the batch on their first axis.
            forcing: The fluxes that are in neither, each broadcasting to (batch, *grid).
        """
        state = State(after, "output", dtype=precision(before, after))
        return refuse(*self.close(State(before, "input"), state, state, Forcing(forcing))).result()

    def adjusted(self, state: State) -> list[Key]:
        """The channels that it changes."""
        fields = self.pressure, self.water, self.temperature, self.precipitation
        keys = [key for field in fields if field is not None for key in state.keys(field)]
        if len(set(keys)) < len(keys):
            raise InputError(f"The fields of an Atmosphere must differ, but are {keys}.")
        return keys

    def close(
        self, before: State, predicted: State, state: State, forcing: Forcing
    ) -> tuple[State, list[Check]]:
        """`state`, with the adjusted channels corrected from `predicted`, and which samples are closed."""
        step = self.area, self.pressure, before, predicted, state, self.adjusted(state), forcing
        if not tracing():  # the usual case, with no search for NaN
            closed, check = self._close(Globe(*step, careful=False))
            if settled(check.met):
                return closed, []
        closed, check = self._close(Globe(*step, careful=True))
        return closed, [check]

    def _close(self, globe: Globe) -> tuple[State, Check]:
        old, new = self._budgets(globe, after=False), self._budgets(globe, after=True)
        dry, pulse = old.pressure - old.water.total, GRAVITY * self.timestep

        water, fall = old.water.total, []
        if self.precipitation is not None:
            fall = globe.blocks(self.precipitation, after=True, floored=True)
            wanted = rain = globe.mean(fall[0])
            water = water + pulse * globe.flux(self.evaporation)
            if self.adjust == "precipitation":
                shift = (dry - new.pressure + new.water.total) / (1 - new.water.slope)  # δ, where s = 1
                wanted = torch.where(rain > 0, ((water - new.water.at(shift)) / pulse).relu(), 0.0)
            water, r = water - pulse * wanted, _ratio(wanted, rain)
            globe.means[self.precipitation] = wanted
        shift = dry + water - new.pressure
        s = _ratio(water, new.water.at(shift))

        thickness = self.da.to(shift.device) + self.db.to(shift.device) * (new.pressure + shift)[:, None]
        warming = torch.zeros_like(shift)
        if self.temperature is not None:
            gained = pulse * globe.flux(self.heating) + LATENT_HEAT * (old.water.total - water)
            warming = (old.energy.total + gained - new.energy.at(shift)) / (HEAT_CAPACITY * thickness.sum(1))

        sound = globe.finite & (shift + warming + s).isfinite()
        wet = (water == 0) | ((water > 0) & (new.water.at(shift) > 0))
        met = sound & wet & (thickness > 0).all(1)

        def where_met(value: Tensor, neutral: float) -> Tensor:
            return torch.where(met, value, neutral)[:, None, None]

        globe.write_pressure(new.surface + where_met(shift, 0.0))
        globe.write(self.water, new.moisture, torch.mul, where_met(s, 1.0), floored=True)
        if self.temperature is not None:
            globe.write(self.temperature, new.temperature, torch.add, where_met(warming, 0.0))
        if self.precipitation is not None:
            globe.write(self.precipitation, fall, torch.mul, where_met(r, 1.0), floored=True)
        why_not = partial(_why_not, sound, wet, water, new.water.total, new.pressure + shift)
        return globe.state, Check(met, why_not)

    def _budgets(self, globe: Globe, *, after: bool) -> "_Budgets":
        da, db = self.da.to(globe.weights.device), self.db.to(globe.weights.device)
        surface = globe.blocks(self.pressure, after=after)[0].double()
        weighted = surface[:, 0] * globe.weights
        read = partial(globe.blocks, after=after, levels=da.shape[0])

        def column(blocks: Iterable[Tensor]) -> Tensor:
            """A `_Column`, along a first axis."""
            plain, pressed = globe.level_means(blocks, weighted)
            return torch.stack([plain @ da + pressed @ db, plain @ db])

        moisture, temperature = read(self.water, floored=after), []
        water = column(moisture)
        energy = torch.zeros_like(water)
        if self.temperature is not None:
            temperature = read(self.temperature)
            energy = HEAT_CAPACITY * column(temperature)
            for wind in self.winds:
                energy = energy + column(block.square() for block in read(wind)) / 2
            if self.geopotential is not None:
                height = globe.on_grid(self.geopotential, "surface_geopotential")
                energy = energy + torch.stack(
                    [weighted @ height, (globe.weights @ height).expand_as(water[0])]
                )
        columns = _Column(water[0], water[1]), _Column(energy[0], energy[1])
        return _Budgets(weighted.sum(1), *columns, surface, moisture, temperature)


class _Column(NamedTuple):
    """⟨Σ Δp x⟩, and its derivative ⟨Σ Δb x⟩ with respect to an even change of pₛ, each of shape (batch,)."""

    total: Tensor
    slope: Tensor

    def at(self, shift: Tensor) -> Tensor:
        return self.total + shift * self.slope


class _Budgets(NamedTuple):
    pressure: Tensor  # ⟨pₛ⟩
    water: _Column  # W
    energy: _Column  # H − L W
    surface: Tensor
    moisture: list[Tensor]
    temperature: list[Tensor]


def _as_flux(flux: Flux | None) -> dict[Any, float]:
    parts = {} if flux is None else {flux: 1.0} if isinstance(flux, int | str) else flux
    if not isinstance(parts, Mapping) or not all(is_single(as_channels(key)) for key in parts):
        raise InputError(
            f"A flux is one field, or a dictionary such as {{'down': 1, 'up': -1}}, not {flux!r}."
        )
    return {as_channels(key): float(coefficient) for key, coefficient in parts.items()}


def _thicknesses(ak: Tensor, bk: Tensor) -> tuple[Tensor, Tensor]:
    """Δa and Δb of each level, whether the levels run down or up."""
    if ak.ndim != 1 or ak.shape != bk.shape or len(ak) < 2:
        raise InputError(
            f"`ak` and `bk` need a value for each interface, but have shapes {tuple(ak.shape)} and "
            f"{tuple(bk.shape)}."
        )
    require(
        (bk >= 0) & (bk <= 1), "bk", "outside [0, 1]", "It is the part that multiplies the surface pressure."
    )
    sign = (bk[-1] - bk[0]).sign()
    da, db = sign * ak.diff(), sign * bk.diff()
    require(
        da + db * 1e5 > 0, "ak + bk * 1000 hPa", "steps against its order", "`bk` must reach the surface."
    )
    return da, db


def _ratio(wanted: Tensor, found: Tensor) -> Tensor:
    return torch.where(found > 0, wanted / torch.where(found > 0, found, 1.0), 1.0)


def _why_not(sound: Tensor, wet: Tensor, wanted: Tensor, found: Tensor, pressure: Tensor, i: int) -> str:
    if not sound[i]:
        return f"A field of the Atmosphere in sample {i} holds NaN or infinity."
    if not wet[i]:
        return (
            f"Sample {i} needs {wanted[i].item() / GRAVITY:.6g} kg/m² of water, and the model gave "
            f"{found[i].item() / GRAVITY:.6g}. Check that evaporation and precipitation are in kg m⁻² s⁻¹."
        )
    return (
        f"Sample {i} has a mean surface pressure of {pressure[i].item():.6g} Pa, at which a level has no "
        "thickness. Check that the pressure and `ak` are in Pa."
    )
