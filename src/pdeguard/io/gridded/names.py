"""What the usual names of axes and variables stand for. They count only where the metadata are silent."""

import re
from functools import lru_cache
from typing import Literal

Role = Literal["lead", "time", "latitude", "longitude", "plane", "index", "vertical", "level", "batch"]

HORIZONTAL = ("latitude", "longitude", "plane", "index")
VERTICAL = ("vertical", "level")
TEMPORAL = ("lead", "time")

AREA_NAMES = ("cell_area", "area", "areacella", "areacello", "areacell")
MEASURE_NAMES = ("cell_volume", "volume", "volcello", *AREA_NAMES, "cell_weights", "weights", "weight", "dx")

_NAMES: dict[Role, str] = {
    "lead": "lead leadtime step predictiontimedelta forecastperiod forecasthour fhour",
    "time": "t time timestep timestamp timecounter validtime oceantime frame snapshot date datetime day "
    "month year hour",
    "latitude": "ytocean yuocean gridyt gphit gphiu gphiv gphif",
    "longitude": "xtocean xuocean gridxt glamt glamu glamv glamf",
    "plane": "x y xc yc position pos space easting northing",
    "index": "i j cell node nod point face element elem row col column southnorth westeast nlat nlon",
    "vertical": "z zc depth height altitude",
    "level": "lev level plev layer pressurelevel isobaricinhpa hybrid bottomtop deptht stocean pfull srho "
    "siglay vertlevel",
    "batch": "member ensemble ens ensemblemember realization realisation number sample run case batch "
    "trajectory traj seed sim simulation channel component species variable",
}
_ROLES = {name: role for role, names in _NAMES.items() for name in names.split()}
_DECORATION = re.compile(
    r"\s*[(\[].*|^grid_(?![xy]t$)|[-_ ](coord\w*|grid|index|idx|id|values?|cent\w+|edges?|s|m|km|stag)$"
)
_ON_GLOBE = re.compile(
    r"(?:geo|nav|center|[rtuvxc])?(?:(lat)(?:itude)?|lon(?:g|gitude)?)(?:2d|rho|psi|cell|[stuvc])?"
)
_MESH = re.compile(
    "cell|nod|(?<!sur)(?<!inter)face|elem|nele|vert(ex|ices)|edge|ncol|mesh|triang|point|grid_?size"
)
_CURVED = re.compile(r"n(lat|lon)|(south_?north|west_?east)(_stag)?|(eta|xi)_(rho|u|v|psi)")


@lru_cache(maxsize=1024)
def role_of_name(name: str) -> Role | None:
    """The role that a name suggests, with or without a unit or plural: `Time (s)`, `x_grid`, `nCells`."""
    word = re.sub(r"[^a-z0-9]+(?=[a-z]|2d$)", "", _DECORATION.sub("", name.strip().lower()))
    if (numbered := _ROLES.get(word.rstrip("0123456789_"))) in ("plane", "batch", "index"):  # x1, not z500
        return numbered
    if match := _ON_GLOBE.fullmatch(word):
        return "latitude" if match[1] else "longitude"
    spellings = (word, word.removesuffix("s"), word.removeprefix("n").removesuffix("s"))
    usual = next((_ROLES[spelling] for spelling in spellings if spelling in _ROLES), None)
    return usual or ("index" if _CURVED.fullmatch(name.lower()) else None)


def is_of_mesh(dim: str) -> bool:
    """Whether an axis is named as one of a mesh or of a curved grid, whose cells differ in size."""
    straight = re.match("[xyz][-_]", dim.lower())  # as in `x_cell`
    return not straight and bool(_MESH.search(dim.lower()) or _CURVED.fullmatch(dim.lower()))


def is_made_up(dim: str) -> bool:
    """Whether a library named this axis for want of a name, as in `dim_0`."""
    return bool(re.fullmatch(r".*_\d+", dim)) and not role_of_name(dim)
