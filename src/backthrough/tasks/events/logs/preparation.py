"""A run on a log builds its networks here, and predicts with them."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch

from backthrough.errors import InputError
from backthrough.settings import PredictOptions
from backthrough.tasks import CellClass, SavedModel
from backthrough.tasks.events.corpus import END, Corpus
from backthrough.tasks.events.logs.baselines import BASELINES
from backthrough.tasks.events.logs.models import LogMixture, LogNetwork
from backthrough.tasks.events.logs.traces import MARKER, Traces
from backthrough.tasks.events.predictor import Predictor, replay
from backthrough.tasks.events.preparation import EventsPreparation

if TYPE_CHECKING:
    from backthrough.streaming import Stream


class LogPreparation(EventsPreparation):
    predict_options = ("top",)
    baselines, mixture = BASELINES, LogMixture

    @property
    def names(self) -> list[str]:
        """Name every code."""
        return [*self.events, "(any other)", END]

    @property
    def job(self) -> int:
        return len(self.names)

    def build(self, cell: CellClass, hidden: int) -> LogNetwork:
        return LogNetwork(cell, len(self.names), hidden, self.settings, self.learned.gap_scale)

    def encode(self, corpus: Corpus, *, open_ended: bool = False) -> Traces:
        if END in corpus.events:
            raise InputError(
                f"The name {END!r} is kept for the end of a case. Rename that event, or leave it out."
            )
        return Traces.of(corpus, self.events)

    def predict(self, data: object, model: SavedModel[Predictor], options: PredictOptions) -> pd.DataFrame:
        """Name the likeliest events to follow each case, or with `replay` each of its steps."""
        notes: list[str] = []
        (corpus, cases), predictor = self.read(data, options, notes), self.predictor(model)
        count, to_come = min(options.top or self.settings.top or 1, cases.width - 1), cases.is_last
        wanted = np.flatnonzero(to_come | options.replay)
        best = np.empty((len(wanted), count), np.intp)
        logs = np.empty(
            (len(wanted), count + 2), np.float32
        )  # The last two are of the end, and of what happened.
        for rows, outputs in replay(predictor, cases):
            if (kept := torch.from_numpy(to_come[rows.numpy()] | options.replay)).any():
                at, happened = np.searchsorted(wanted, rows[kept].numpy()), cases.targets(rows[kept])[:, None]
                asked = torch.cat([torch.full_like(happened, cases.width + MARKER), happened], 1)
                best[at], logs[at] = (
                    each.numpy() for each in predictor.likeliest(outputs[kept], count, asked)
                )

        columns: dict[str, Any] = {"step": cases.position[wanted] + 1}
        if options.replay:
            columns["event"] = np.full(len(wanted), None)
            columns["event"][~to_come] = np.array(corpus.events, object)[corpus.on.indices]
            columns["nll"] = np.where(to_come, np.nan, -logs[:, -1])
        names, chances = np.array(self.names, object), np.exp(logs)
        for rank in range(count):
            columns |= {f"next_{rank + 1}": names[best[:, rank]], f"p_{rank + 1}": chances[:, rank]}
        predictions = corpus.labels(cases.owner[wanted]).join(
            pd.DataFrame(columns | {"p_end": chances[:, -2]})
        )
        predictions.attrs["notes"] = notes
        return predictions

    def stream(self, model: SavedModel[Predictor]) -> "Stream":
        from backthrough.tasks.events.logs.streaming import stream_of_log  # It loads the compiler.

        assert isinstance(model.network, LogNetwork)
        return stream_of_log(model.network, self.names)

    def export(self, model: SavedModel[Predictor]) -> tuple[bytes, list[str]]:
        from backthrough.tasks.events.logs.export import export  # ONNX is an extra.

        return export(model, self.predictor, self.names)
