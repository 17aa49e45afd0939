"""Public records of real plants: their files, their columns, and which part is for training.

- Cascaded tanks: M. Schoukens and J.-P. Noël, 2017, nonlinearbenchmark.org.
- Hair dryer: L. Ljung, DaISy 96-006 (B. De Moor, KU Leuven).
- Two occupied houses: J. Leprince and others, 2022, JulienLeprince/fiftyshadesofgrey.
- TCLab with two heaters: J. Hedengren, APMonitor/arduino. With one: the Dowling lab, dowlinglab/pyomo-doe.

Held back, under their own names in the source releases of three Python packages:

- A buck converter: SysIdentPy 0.3.4.
- A heated building: DarkGreyBox.
- Two rivers, and groundwater by the Schwingbach (Justus Liebig University Giessen): SPOTPY.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pdeguard.bench.series.arx import Series, series_of
from pdeguard.errors import InputError
from pdeguard.io.columns import Columns
from pdeguard.io.runs import read_logs

File = tuple[str, dict[str, Any]]  # its name, and its [table]


@dataclass(frozen=True)
class Experiments:
    """Experiments with `substeps` rows in a planning step. The first `controls` inputs are the controls."""

    series: list[Series]
    controls: int
    substeps: int

    @classmethod
    def read(cls, folder: Path, files: tuple[File, ...]) -> "Experiments":
        if missing := [name for name, _ in files if not (folder / name).is_file()]:
            raise InputError(f"{folder} has no {missing[0]}. Give --data the folder of the measured plants.")
        logs = [read_logs(folder / name, Columns(**table)) for name, table in files]
        series = [one for runs in logs for one in series_of(runs)]
        return cls(series, logs[0]["control"][0].shape[1], logs[0]["substeps"])

    def runs(self) -> dict[str, Any]:
        """RUNS, at the logs' own rate."""
        runs: dict[str, Any] = {
            "state": [y for y, _ in self.series],
            "control": [v[:, : self.controls] for _, v in self.series],
        }
        if self.series[0][1].shape[1] > self.controls:
            runs["disturbance"] = [v[:, self.controls :] for _, v in self.series]
        return runs | ({"substeps": self.substeps} if self.substeps > 1 else {})

    def coarse(self) -> list[Series]:
        """The readings at the planning instants, and the inputs' means between them."""
        fine = self.substeps
        return [(y[::fine], v.reshape(-1, fine, v.shape[1]).mean(1)) for y, v in self.series]

    def cut(self, share: float, overlap: int = 0) -> tuple["Experiments", "Experiments"]:
        """That share of each experiment's instants, and the rest with `overlap` instants before them."""
        early, late, fine = [], [], self.substeps
        for y, v in self.series:
            rows = int(np.round(share * (len(v) // fine + 1), 6))
            end, start = (rows - 1) * fine, (rows - overlap) * fine
            early.append((y[: end + 1], v[:end]))
            late.append((y[start:], v[start:]))
        return Experiments(early, self.controls, fine), Experiments(late, self.controls, fine)


@dataclass(frozen=True)
class Record:
    """`test` names other files, or else is the share of the first ones that comes before the test part."""

    horizon: int
    train: tuple[File, ...]
    test: tuple[File, ...] | float

    def parts(self, folder: Path) -> tuple[Experiments, Experiments]:
        logs = Experiments.read(folder, self.train)
        return (
            (logs, Experiments.read(folder, self.test))
            if isinstance(self.test, tuple)
            else logs.cut(self.test)
        )


def _tanks(part: str) -> tuple[File]:
    return (("cascaded_tanks.csv", {"state": f"y{part}", "control": f"u{part}"}),)


def _house(number: int) -> Record:
    table = {"state": "yTi", "control": "Thm", "disturbance": ["Ta", "Ps"]}
    return Record(24, ((f"dutch_house_{number}.csv", table),), 0.75)


def _two_heaters(board: str, degrees: str = "", percent: str = "") -> tuple[File]:
    table = {
        "state": [f"Temperature {i}{degrees}" for i in (1, 2)],
        "control": [f"Heater {i}{percent}" for i in (1, 2)],
        "time": "Time (sec)",
        "interval": 3,
    }
    return ((f"tclab_mimo_{board}.txt", table),)


ONE_HEATER: dict[str, File] = {
    name: (f"{name}.csv", {"state": "T1", "control": "Q1", "interval": 3})
    for name in ("tclab_step", "tclab_sine2", "tclab_sine5")
}
MAIN = {
    "tanks": Record(50, _tanks("Est"), _tanks("Val")),
    "dryer": Record(20, (("dryer.dat", {"state": 1, "control": 0}),), 0.7),
    "tclab_mimo": Record(60, _two_heaters("a", " (degC)", " (%)"), _two_heaters("b")),
    "house3": _house(3),
    "house1": _house(1),
}
DEVELOPMENT = MAIN | {
    name: Record(60, tuple(other for other in ONE_HEATER.values() if other != file), (file,))
    for name, file in ONE_HEATER.items()
}

_BUCK = {"state": "y", "control": "input"}
_CATCHMENT = {"state": "Discharge[ls-1]", "control": "rainfall[mm]", "disturbance": "TURC [mm d-1]"}
# Rain stands for the control. The well's stamps swap days and months, so its rows are counted.
_WELL = {"state": "gwhead_m", "control": "rain_mmday", "disturbance": "airtemp_degC", "time": ""}
HELD_BACK = {
    "buck": Record(20, (("buck_id.csv", _BUCK),), (("buck_valid.csv", _BUCK),)),
    "building": Record(24, (("demo_data.csv", {"state": "Ti", "control": "Ph", "disturbance": "Ta"}),), 0.75),
    "catchment": Record(20, (("hymod_input.csv", _CATCHMENT),), 0.75),
    "fulda": Record(
        20, (("fulda_climate.csv", {"state": "Q", "control": "Prec", "disturbance": "tmean"}),), 0.75
    ),
    "groundwater": Record(24, (("driver_data_site24.csv", _WELL),), 0.75),
}
RECORDS = DEVELOPMENT | HELD_BACK
