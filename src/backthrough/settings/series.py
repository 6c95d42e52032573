"""`compare series` takes these settings."""

import re
from dataclasses import dataclass
from typing import Literal

from backthrough.errors import InputError
from backthrough.settings.common import StreamSettings
from backthrough.settings.options import REQUIRED, duration, input_file, option
from backthrough.settings.reading import SeriesOptions

MOST_QUANTILES = 99


def is_zero(duration: str) -> bool:
    """Tell whether a duration is 0, with or without a unit."""
    return re.fullmatch(r"0+(\.0*)?\s*[a-zA-Z]*", duration.strip()) is not None


@dataclass(frozen=True, kw_only=True)
class SeriesSettings(StreamSettings, SeriesOptions):
    """Compare cells at forecasting a time series.

    A duration is a time such as 30min, 12h or 7d, or a bare number of steps.
    """

    target: tuple[str, ...] = option(REQUIRED)
    lookback: str | None = duration(
        None, "The rows that a cell steps through, such as 120h; by default up to seven seasons."
    )
    horizon: str | None = duration(None, "Forecast every step up to this time after the last input row.")
    lead: tuple[str, ...] = duration(
        (),
        "Forecast only these times after the last input row, such as 30min,60min. 0 is that row.",
        commas=True,
    )
    season: str | None = duration(
        None, "The period of the seasonal pattern; by default a day, a week or a year, from the step."
    )
    calendar: bool = option(True, "Give the models the time of day, of the week and of the year.")
    pretrained: str | None = input_file(
        None,
        "Try a pretrained forecaster too, by name or folder, such as amazon/chronos-2.",
        placeholder="MODEL",
    )
    validation_from: str | None = option(
        None,
        "The date on which validation data starts; by default after 70% of the rows, or as few as 50%.",
        placeholder="DATE",
    )
    test_from: str | None = option(
        None,
        "The date on which test data starts; by default 15% of the rows after validation.",
        placeholder="DATE",
    )
    folds: int = option(
        1, "Cut the test period into this many parts, and train anew on all that precedes each.", at_least=1
    )
    interval: float = option(
        0.9, "The share of values that a prediction interval should hold.", above=0, below=1
    )
    quantiles: tuple[float, ...] = option(
        (), "Forecast these quantiles too, such as 0.1,0.5,0.9.", above=0, below=1, commas=True
    )
    loss: Literal["mae", "mse", "huber"] | None = option(
        None, "The error that training lowers; by default huber, or mse for intermittent demand."
    )
    jitter: float = option(
        3.0,
        "In training, shift each window's levels at random by this many times their drift; 0 turns it off.",
        at_least=0,
    )
    windows: int | None = option(
        None,
        "Training windows in an epoch; by default all, within 2,000 to 50,000 (20,000 with 12 leads or more).",
        at_least=1,
    )
    batch_size: int | None = option(  # type: ignore[assignment]
        None, "Windows in a batch; by default 16 to 128, by the size of the data."
    )
    weight_decay: float | None = option(  # type: ignore[assignment]
        None, "Weight decay; by default from 1 on small data to 0.1 on large."
    )
    dropout: float = option(0.1, "Dropout on the last state, and between stacked layers.")

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "quantiles", tuple(sorted(set(self.quantiles))))

    def check(self) -> None:
        super().check()
        if len(self.quantiles) > MOST_QUANTILES:
            raise InputError(
                f"--quantiles names {len(self.quantiles):,} levels, and the limit is {MOST_QUANTILES}."
            )
        if self.history and any(map(is_zero, self.lead)):
            raise InputError(
                "With --lead 0 the target is its own last input. Add --no-history to give it from the other columns "
                "alone, or use --lead 1 and name the columns that run ahead of it with --known."
            )
        if self.pretrained is not None and not self.history:
            raise InputError("--pretrained forecasts from the target's past, which --no-history withholds.")
        if not self.target:
            raise InputError("--target must name the column to forecast.")
        if self.horizon is not None and self.lead:
            raise InputError("Give --horizon (every step up to a time) or --lead (only that time), not both.")
        if self.horizon is None and not self.lead:
            raise InputError(
                "Say how far ahead to forecast: --horizon 12h for every step up to 12 hours, "
                "or --lead 12h for that time alone."
            )
