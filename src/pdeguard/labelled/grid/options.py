"""A user's words for the grid, turned into arrays. The command and `cell_weights` share them."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from pdeguard.errors import InputError
from pdeguard.io.cf_decoding import MARKERS, PACKING, RANGES
from pdeguard.io.gridded.dataset import REFERENCES, find, lookup, open_dataset
from pdeguard.io.gridded.layouts import open_file
from pdeguard.io.gridded.stored import ROOT, UNNAMED, Contents, Stored

from .coordinates import Grid
from .domain import Domain, Hints, find_domain
from .field_choice import as_weights, only_field
from .grid_files import check_same_axes


@dataclass(frozen=True)
class GridOptions:
    """The options of `conserve_file` that describe the grid, as it describes them."""

    dims: str | Sequence[str] = ()
    over: str | Sequence[str] = ()
    time: str | None = None
    periodic: str | Sequence[str] = ()
    points: str | None = None
    weights: Any = None
    density: Any = None
    mask: Any = None
    opened: list[Path] = field(default_factory=list)  # the other files that they have led to

    def choose_fields(
        self, contents: Contents, var: str | Sequence[str] | None, *spoken_for: Any
    ) -> list[Stored]:
        """The fields that `var` names, or else the only array that no option names and that could be one."""
        words = [
            word.lstrip("~")
            for word in (*spoken_for, self.weights, self.density, self.mask)
            if isinstance(word, str)
        ]
        others = [found.name for word in words if (found := lookup(contents, word))]
        fields = {}
        wanted: Sequence[str | None] = [var] if isinstance(var, str) else var or [None]
        for name in wanted:
            if UNNAMED in contents and name not in contents:
                name = UNNAMED
            found = contents[only_field(contents, others)] if name is None else find(contents, name)
            fields[found.name] = found
        return [*fields.values()]

    def domain(
        self,
        contents: Contents,
        stored: Stored,
        files: ExitStack,
        total: xr.DataArray | None = None,
        *,
        timed: bool = False,
    ) -> Domain:
        """The domain of a field. Other files stay open until `files` closes."""
        dataset = open_dataset(contents, stored)
        grid = Grid(dataset, stored.short_name)

        def resolved(given: Any, *words: str, whole: bool = False) -> Any:
            if given is None or (isinstance(given, str) and given in words and not lookup(contents, given)):
                return given
            if isinstance(given, str) and lookup(contents, given, stored):
                return as_data_array(find(contents, given, stored))
            other, name = (as_contents(given), None) if hasattr(given, "coords") else self._open(given, files)
            if other is None:
                return as_data_array(find(contents, str(given), stored))  # which says what there is
            if name is None and whole and not isinstance(given, xr.DataArray):
                meant = as_weights(open_dataset(other), grid.field)
                if isinstance(meant, xr.Dataset):
                    return meant
                name = meant.encoding["path"]
            (chosen,) = GridOptions().choose_fields(other, name or _lone(other))
            array = _from_other_file(grid, other, chosen)
            if isinstance(given, xr.DataArray):
                array.name = array.encoding["path"] = given.name or "the given array"
            elif not isinstance(given, xr.Dataset):
                array.encoding = array.encoding | {"path": f"{self.opened[-1].name}:{chosen.name}"}
            return array

        outside = isinstance(self.mask, str) and self.mask.startswith("~") and not self.mask.startswith("~/")
        whole = str(self.density) == "1" if isinstance(self.density, str | int) else False
        hints = Hints(
            *(names(self.dims), names(self.over), self.time, names(self.periodic), self.points),
            weights=resolved(self.weights, "equal", whole=True),
            density=xr.DataArray(1.0, name="1", attrs={"units": "1"}) if whole else resolved(self.density),
            mask=resolved(self.mask[1:] if outside else self.mask, "none"),
            outside=outside,
        )
        return find_domain(dataset, stored.short_name, hints, total, timed=timed)

    def _open(self, given: Any, files: ExitStack) -> tuple[Contents | None, str | None]:
        """The file and the variable of `FILE` or `FILE:VARIABLE`."""
        file, _, name = (given, "", "") if Path(given).exists() else str(given).rpartition(":")
        if not file:
            if Path(given).suffix:
                raise InputError(f"There is no file {given}, and no variable of that name. Check the path.")
            return None, None
        self.opened.append(Path(file))
        return files.enter_context(open_file(file)), name or None


def names(axes: str | Sequence[str]) -> tuple[str, ...]:
    """Names of axes, from a sequence or from text such as "lat,lon"."""
    return tuple(filter(None, map(str.strip, axes.split(",") if isinstance(axes, str) else axes)))


def as_data_array(stored: Stored) -> xr.DataArray:
    """A stored array with its name."""
    array = xr.DataArray(stored.variable, name=stored.short_name)
    array.encoding = stored.variable.encoding
    return array


def as_contents(data: Any) -> Contents:
    """An xarray object as the contents of a file. What xarray has left undecoded is then decoded."""
    dataset = data if hasattr(data, "data_vars") else data.to_dataset(name=UNNAMED)
    contents = {
        str(name): _InMemory(str(name), one, one.dims, _attributes(one))
        for name, one in dataset.variables.items()
    }
    return {ROOT: Stored(ROOT, attrs=dataset.attrs), **contents}


class _InMemory(Stored):
    @property
    def variable(self) -> xr.Variable:
        packed = (
            np.dtype(self.data.encoding.get("dtype", self.dtype)).kind in "iu"
        )  # and so is its valid range
        attrs = {key: value for key, value in self.attrs.items() if not (packed and key in RANGES)}
        if self.dtype.kind in "iuf" and attrs.keys() & {*PACKING, *MARKERS, *RANGES} and not self.data.chunks:
            variable = Stored(self.name, self.data, self.dims, attrs).variable
        else:
            variable = self.data.to_base_variable()
            variable.attrs = attrs
        variable.encoding = {"path": self.name, "source": self.data.encoding.get("source")}
        return variable


def _attributes(variable: xr.Variable) -> dict[Any, Any]:
    return {key: variable.encoding[key] for key in REFERENCES if variable.encoding.get(key)} | variable.attrs


def _lone(contents: Contents) -> str | None:
    """The only array that is not a coordinate, whatever its name."""
    found = [name for name, one in contents.items() if one.shape and one.dims != (name,)]
    return found[0] if len(found) == 1 else None


def _from_other_file(grid: Grid, contents: Contents, chosen: Stored) -> xr.DataArray:
    """A variable of another file, once its coordinates are known to be the field's."""
    check_same_axes(grid, Grid(open_dataset(contents, chosen), chosen.short_name))
    array = as_data_array(chosen)
    return array[0] if array.name == "nod_area" and array.ndim > 1 else array  # FESOM's, at the surface
