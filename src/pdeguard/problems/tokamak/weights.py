"""The trained KSTAR networks, by Jaemin Seo.

They come from https://github.com/jaem-seo/AI_tokamak_control, under the MIT licence (Copyright (c) 2022
Jaemin Seo), and are not part of this package. A download keeps his LICENSE beside them.
"""

import hashlib
import os
from importlib.util import find_spec
from pathlib import Path

from pdeguard.errors import InputError

REPOSITORY, COMMIT = "jaem-seo/AI_tokamak_control", "c5bd844d67945311ec9585736ce6b92b68a542a3"
UPSTREAM = f"https://raw.githubusercontent.com/{REPOSITORY}/{COMMIT}/"

STEADY = "weights/nn/best_model0"
DYNAMICS = "weights/lstm/v220505/best_model0"
BETA = "weights/bpw/best_model0"
POLICY = "weights/rl/rt_control/3frame_v220505/best_model.zip"
SHA256 = {
    STEADY: "a9605738579951e401ef3978e2a8897a2ca34764c4982b6abc0f425ffbb59940",
    DYNAMICS: "de174bf946f0bd7779d63a1bb736df98bc74a4d834b5770d79f947248130c52f",
    BETA: "944358cb6c2158801ea126e882ffe11f7dcb08cfd6e492ddbfd533fd972b5d47",
    POLICY: "1eae3804ec489454e16d1d3dd5901d450afcd58b3ea5d6c2a25b3b372b19122d",
}
LICENCE = {"LICENSE": "fb9ee7a520b23d255f0f019d7c3e3c6c2bc2180a90d5fbffb8709d469b9e4eb9"}

_WAY_OUT = (
    f"Clone https://github.com/{REPOSITORY} (by Jaemin Seo, MIT licence), check out commit {COMMIT}, "
    "and set PDEGUARD_KSTAR to that folder."
)


def weights_folder() -> Path:
    """The folder in PDEGUARD_KSTAR, or else the user's cache, filled on first use. Each hash is checked."""
    if find_spec("h5py") is None:
        raise InputError("The KSTAR weights are read with h5py. Run: pip install 'pdeguard[files]'")
    named = os.environ.get("PDEGUARD_KSTAR")
    return _checked(Path(named).expanduser()) if named else _downloaded()


def _checked(folder: Path) -> Path:
    for name, digest in SHA256.items():
        path = folder / name
        if not path.is_file():
            raise InputError(f"PDEGUARD_KSTAR is {folder}, which has no file {name}. {_WAY_OUT}")
        if hashlib.sha256(path.read_bytes()).hexdigest() != digest:
            raise InputError(f"{path} is damaged or of another version: its SHA-256 differs. {_WAY_OUT}")
    return folder


def _downloaded() -> Path:
    import pooch

    cache = pooch.create(pooch.os_cache("pdeguard") / "kstar", UPSTREAM, registry=LICENCE | SHA256)
    for name in cache.registry:
        try:
            cache.fetch(name)
        except (OSError, ValueError) as error:
            cause = "has the wrong SHA-256" if "SHA256" in str(error) else f"failed ({type(error).__name__})"
            raise InputError(
                f"The tokamak needs the KSTAR weights, and the download of {name} {cause}. {_WAY_OUT}"
            ) from None
    return Path(cache.abspath)
