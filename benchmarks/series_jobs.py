"""The forecasting benchmarks share these jobs. Each has only its own flags, and defaults for the rest."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd


@dataclass(frozen=True)
class Job:
    file: str
    options: dict[str, Any]
    hidden_rows: int = 0
    """So many rows at the end of each series are never shown, and are forecast by the model handed over."""
    hidden_series: str | None = None
    """This series is never shown."""

    def read(self, folder: Path) -> tuple[Path | pd.DataFrame, pd.DataFrame | None]:
        """Return what a model is shown, and what is hidden from it."""
        if not (self.hidden_rows or self.hidden_series):
            return folder / self.file, None
        key = self.options.get("id")
        frame = pd.read_csv(folder / self.file, dtype={key: str})
        if self.hidden_series:
            hidden = frame[key] == self.hidden_series
        else:
            hidden = frame.groupby(key or (lambda _: 0)).cumcount(ascending=False) < self.hidden_rows
        return frame[~hidden], frame[hidden]


RIVER = {"lookback": "6h", "lead": "30min,60min"}
WEEK = {"target": "y", "id": "unique_id", "lookback": 168}
BASINS = {"target": "q", "id": "basin", "static": ["elev", "slope", "area"]}
BASINS |= {"history": False, "lead": 0, "lookback": "120d"}
JOBS = {
    "load": Job("load_five_zones.csv.gz", {**WEEK, "horizon": 24}),
    "prices": Job("prices.csv.gz", {**WEEK, "horizon": 24, "known": ["Exogenous1", "Exogenous2"]}),
    "m4": Job("m4_hourly.csv.gz", {**WEEK, "horizon": 48, "season": 24}, hidden_rows=48),
    "airline": Job("airline.csv", {"target": "Passengers", "lookback": 24, "horizon": 12}, hidden_rows=12),
    "jena": Job("jena_hourly.csv.gz", {"target": "T (degC)", "lookback": "120h", "lead": "12h"}),
    "jena-raw": Job(
        "jena_raw_2017b.zip", {"target": "T (degC)", "every": "1h", "lookback": "72h", "lead": "12h"}
    ),
    "solar": Job("solar_hourly.csv.gz", {"target": "ac_power", "lookback": "72h", "lead": "1h"}),
    "kentucky": Job("river_usgs_raw.txt", {"target": "07_00065", **RIVER}),
    "walnut": Job("river_walnut_creek.csv.gz", {"target": "south_state_gage_ft", **RIVER}),
    "camels": Job("camels_four_basins.csv.gz", BASINS),
    "camels-unseen": Job("camels_four_basins.csv.gz", BASINS, hidden_series="01022500"),
}
