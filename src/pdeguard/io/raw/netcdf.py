"""The variables of a NetCDF file, with their values as they are stored."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pdeguard.io.atomic import PathLike

from .truncation import check_netcdf


@contextmanager
def open_netcdf(path: PathLike, mode: Any = "r") -> Iterator[Any]:
    """A whole `netCDF4.Dataset`, set to convert nothing that is read from it or written to it."""
    import netCDF4

    with netCDF4.Dataset(path, mode) as root:
        if mode == "r":
            check_netcdf(path, root)
        root.set_auto_maskandscale(False)
        root.set_auto_chartostring(False)
        yield root


def netcdf_variables(group: Any) -> dict[str, Any]:
    """Every variable of an open file by its path."""
    found = {f"{group.path}/{name}".lstrip("/"): stored for name, stored in group.variables.items()}
    for child in group.groups.values():
        found |= netcdf_variables(child)
    return found


def netcdf_attributes(item: Any) -> dict[str, Any]:
    """The attributes of a group or a variable."""
    return {key: item.getncattr(key) for key in item.ncattrs()}
