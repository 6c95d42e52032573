"""The baseline `pretrained` is a Chronos model, which forecasts from a long history with no training.

It is slow, so a comparison samples the windows that are scored. Their number goes by the model's weights and by the
tokens that it reads, never by a clock, so every machine takes the same ones.
"""

import importlib.util
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Self

import msgspec
import numpy as np
import torch
from rich.progress import track

from backthrough.console import plain_console
from backthrough.errors import InputError
from backthrough.extras import how_to_install
from backthrough.tasks.series.layout import WindowLayout
from backthrough.tasks.series.panel import Panel, Rows
from backthrough.tasks.series.splits import FEWEST_WINDOWS, Split
from backthrough.tasks.series.windows import Windows
from backthrough.tasks.shared.arrays import Floats
from backthrough.tasks.shared.named_model import NamedModel, hushed

NAME, ACTIVITY = "pretrained", "Forecasting with the pretrained model"
WORK = 6.4e12  # A run may spend so many weights times tokens, which take a slow core two and a half minutes.
LONGEST_REPLAY = 20  # This many times as much is refused.
PATCH = 16  # A token holds so many rows of one column.
CONTEXTS = 1024, 512, 256, 128  # The history is the longest of these that leaves `ENOUGH_WINDOWS`.
ENOUGH_WINDOWS, MOST_WINDOWS = 200, 2_500
VALIDATION_SHARE = 0.4
TOKENS_AT_ONCE = 1_200


@dataclass(frozen=True)
class Chronos(NamedModel):
    weights: Annotated[int, msgspec.Meta(ge=1, le=2**40)]
    context: Annotated[int, msgspec.Meta(ge=1, le=CONTEXTS[0])]  # It reads up to so many rows.
    takes_known: bool

    flag = "--pretrained"

    @classmethod
    def named(cls, name: str, panel: Panel, layout: WindowLayout, splits: Sequence[Split]) -> Self:
        """Fetch the model that the user has named, and give it as much history as its time allows."""
        _require_chronos()
        source, checksum, files = cls.fetch(name)
        pipeline = _open(checksum, files)
        if layout.leads[-1] > (reach := pipeline.model_prediction_length):
            raise InputError(
                f"{source} forecasts up to {reach:,} steps, and the last lead is {layout.leads[-1]:,}. "
                "Shorten it, or resample with --every."
            )
        weights = sum(each.numel() for each in pipeline.inner_model.parameters())
        takes_known = type(pipeline).__name__ != "ChronosBoltPipeline"
        for context in CONTEXTS:
            rows = min(context, pipeline.model_context_length)
            model = cls(name, source.revision, checksum, weights, rows, takes_known)
            if (count := model.affordable(panel, layout, _held_out(splits))) >= ENOUGH_WINDOWS:
                break
        if int(VALIDATION_SHARE * count / len(splits)) < FEWEST_WINDOWS:
            raise InputError(
                f"{source} could forecast only {count:,} windows in its three minutes, which is too few to judge "
                "it. Give fewer --folds, targets or --known columns, or a smaller model."
            )
        return model

    def affordable(self, panel: Panel, layout: WindowLayout, origins: Rows) -> int:
        """Count the windows like those at `origins` that one run has the time for."""
        return int(WORK / self.weights / self._tokens(panel, layout, origins).mean())

    def sampled(self, panel: Panel, layout: WindowLayout, splits: Sequence[Split]) -> list[Split]:
        """Limit the windows that each fold scores."""
        count = min(self.affordable(panel, layout, _held_out(splits)), MOST_WINDOWS) // len(splits)
        validated = int(VALIDATION_SHARE * count)
        return [replace(split, most=(validated, count - validated)) for split in splits]

    def forecast(self, windows: Windows, origins: Rows) -> Floats:
        """Give (B, L, K). The panel remembers each forecast, so none is made twice."""
        console, panel, layout = plain_console(stderr=True), windows.panel, windows.layout
        batches = self._batches(panel, layout, origins)
        shown = console.is_terminal and len(batches) > 1
        for batch in track(batches, ACTIVITY, console=console, transient=True, disable=not shown):
            self._remember(panel, layout, batch, windows.preprocessing.settings.loss == "mse")
        pieces = [
            windows.view(piece).base.held(torch.from_numpy(np.stack([panel.remembered[at] for at in piece])))
            for piece in windows.pieces(origins)
        ]
        return torch.cat(pieces).numpy()

    def prepare(
        self, panel: Panel, layout: WindowLayout, origins: Rows, *, mean: bool
    ) -> Iterator[tuple[str, float]]:
        """Make these forecasts ahead of need, and now and then yield the share that is done."""
        batches = self._batches(panel, layout, origins)
        for done, batch in enumerate(batches, 1):
            self._remember(panel, layout, batch, mean)
            yield ACTIVITY, done / len(batches)

    def check_replay(self, windows: Windows, origins: Rows) -> None:
        if len(origins) > (most := LONGEST_REPLAY * self.affordable(windows.panel, windows.layout, origins)):
            raise InputError(
                f"{self} would take about an hour or more for these {len(origins):,} origins, and the limit is "
                f"{most:,}. Replay a part of the file, or name a model without it in --model."
            )

    def load(self) -> Any:
        """Open the model, if the user has named one with this checksum before."""
        _require_chronos()
        return _open(
            self.checksum, self.files("needs the pretrained forecaster", "name another with --model")
        )

    def _rows(self, panel: Panel, origins: Rows) -> Rows:
        return np.asarray(np.minimum(origins + 1 - panel.starts[panel.series_of[origins]], self.context))

    def _tokens(self, panel: Panel, layout: WindowLayout, origins: Rows) -> Rows:
        columns = len(panel.recipe.targets) + self.takes_known * len(panel.recipe.known)
        return columns * (-(-self._rows(panel, origins) // PATCH) + 1 + -(-layout.leads[-1] // PATCH))

    def _batches(self, panel: Panel, layout: WindowLayout, origins: Rows) -> list[Rows]:
        """Group the origins that are new by the length of their history, as a batch is padded to its longest."""
        new = np.setdiff1d(origins, [*panel.remembered])
        tokens = self._tokens(panel, layout, new)
        order = np.argsort(tokens, kind="stable")
        starts = np.flatnonzero(np.diff(np.cumsum(tokens[order]) // TOKENS_AT_ONCE, prepend=-1))
        return np.split(new[order], starts)[1:]

    def _remember(self, panel: Panel, layout: WindowLayout, origins: Rows, mean: bool) -> None:
        leads, pipeline = np.array(layout.leads), self.load()
        pasts = [
            slice(at + 1 - rows, at + 1) for at, rows in zip(origins, self._rows(panel, origins), strict=True)
        ]
        # The model works in float32, which would blur a high level. It takes NaN as missing.
        last = panel.truth[origins]
        targets = [
            torch.from_numpy((panel.truth[past] - y).T).float() for past, y in zip(pasts, last, strict=True)
        ]
        inputs: list[Any] = [row for each in targets for row in each]
        if self.takes_known:
            inputs = [
                {"target": y, **_known(panel, past, leads[-1])}
                for y, past in zip(targets, pasts, strict=True)
            ]
        levels = list(pipeline.quantiles) if mean else [0.5]
        found, _ = pipeline.predict_quantiles(
            inputs, prediction_length=int(leads[-1]), quantile_levels=levels
        )
        quantiles = torch.stack([*found]).double().numpy().reshape(*last.shape, leads[-1], len(levels))
        # Its own "mean" is the median. For the real one, each quantile stands for the levels that are nearest to it.
        mass = np.diff([0, *np.convolve(levels, [0.5, 0.5])[1:-1], 1])
        values = (quantiles @ mass).transpose(0, 2, 1)[:, leads - 1] + last[:, None]
        panel.remembered.update(zip(origins.tolist(), values, strict=True))


def _known(panel: Panel, past: slice, steps: int) -> dict[str, Any]:
    if not panel.recipe.known:
        return {}
    end = min(past.stop + steps, panel.ends[panel.series_of[past.start]])
    values, rows = (
        np.full((past.stop + steps - past.start, panel.known.shape[1]), np.nan),
        past.stop - past.start,
    )
    values[: end - past.start] = panel.known[past.start : end]
    # A column that has never moved has no scale, so its first change would look enormous.
    low, high = (extreme.reduce(values[:rows]) for extreme in (np.fmin, np.fmax))
    values = np.where(high > low, values - low, 0.0).T
    return {
        "past_covariates": {str(n): column[:rows] for n, column in enumerate(values)},
        "future_covariates": {str(n): column[rows:] for n, column in enumerate(values)},
    }


def _held_out(splits: Sequence[Split]) -> Rows:
    return np.concatenate([part for split in splits for part in (split.parts.validation, split.parts.test)])


def _require_chronos() -> None:
    if importlib.util.find_spec("chronos") is None:
        raise InputError(
            f"--pretrained needs the library chronos-forecasting. Run: {how_to_install('pretrained')}"
        )


@lru_cache(maxsize=1)
def _open(checksum: str, files: tuple[Path, ...]) -> Any:
    """Read the model from its folder, with no network, pickle or code of its own."""
    import chronos

    folder = files[0].parent
    problem = f"The model in {folder} (--pretrained) cannot be used"
    if (folder / "adapter_config.json").exists():  # That would load another model, which has no checksum.
        raise InputError(f"{problem}: it is an adapter. Merge it into its base model, and name that.")
    try:
        with hushed(), torch.random.fork_rng(devices=[]):
            pipeline = chronos.BaseChronosPipeline.from_pretrained(
                folder,
                local_files_only=True,
                use_safetensors=True,
                trust_remote_code=False,
                dtype=torch.float32,
            )
    except Exception as error:  # The libraries raise many kinds, down to a bare assertion.
        cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        raise InputError(f"{problem}: {cause}. Name a Chronos model, such as amazon/chronos-2.") from error
    if pipeline.forecast_type is not chronos.ForecastType.QUANTILES:
        raise InputError(f"{problem}: it draws its forecasts at random. Try amazon/chronos-2.")
    return pipeline
