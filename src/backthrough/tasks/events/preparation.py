"""The events that a run knows, and prediction with them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import msgspec
import numpy as np
import pandas as pd
import torch

from backthrough.settings import PredictOptions
from backthrough.settings.events import EventsSettings
from backthrough.tasks import Arrays, CellClass, Preparation, SavedModel, Shapes
from backthrough.tasks.events.models import Network, frame_model, frame_nll, replay
from backthrough.tasks.events.reading import UNSPLIT, read_parts
from backthrough.tasks.events.rolls import Rolls
from backthrough.wording import counted


@dataclass(frozen=True)
class EventsPreparation(Preparation[EventsSettings, Network]):
    events: list[str]  # those of the training part

    def save(self) -> tuple[Mapping[str, object], Arrays]:
        return {"events": self.events}, {}

    @classmethod
    def restore(cls, settings: EventsSettings, values: Mapping[str, object], arrays: Arrays) -> Self:
        return cls(settings, msgspec.convert(values["events"], list[str]))

    def fitted_shapes(self) -> Shapes:
        return {"logits": (2, len(self.events) + 1)}

    def build(self, cell: CellClass, hidden: int) -> Network:
        return Network(cell, len(self.events) + 1, hidden, self.settings)

    def predict(self, data: object, model: SavedModel[Network], options: PredictOptions) -> pd.DataFrame:
        """Each event's probability in the frame after each piece, or with `replay` in every frame."""
        parts = read_parts(data, options.encoding)
        # An empty frame at the end of each piece stands for the one to come.
        rolls = Rolls.of([[*piece, []] for pieces in parts.values() for piece in pieces], self.events)
        to_come = rolls.position == rolls.lengths[rolls.piece] - 1
        wanted = np.flatnonzero(to_come | options.replay)
        chances = np.empty((len(wanted), rolls.width), np.float32)
        nll = np.empty(len(wanted), np.float32)
        for rows, logits in replay(frame_model(model), rolls):
            kept = torch.from_numpy(to_come[rows.numpy()] | options.replay)
            at = np.searchsorted(wanted, rows[kept].numpy())
            chances[at] = logits[kept].sigmoid().numpy()
            nll[at] = frame_nll(logits[kept], rolls.dense(rows[kept])).numpy()

        names = [(part, number + 1) for part, pieces in parts.items() for number in range(len(pieces))]
        cases = (
            pd.DataFrame(names, columns=["part", "piece"]).iloc[rolls.piece[wanted]].reset_index(drop=True)
        )
        cases["frame"] = rolls.position[wanted] + 1
        if options.replay:
            cases["nll"] = np.where(to_come[wanted], np.nan, nll)
        columns = [f"p({event})" for event in self.events] + ["p_other"]
        predictions = cases.join(pd.DataFrame(chances, columns=columns))
        if UNSPLIT in parts:
            predictions = predictions.drop(columns="part")
        unknown = f"{counted(rolls.unknown, 'frame')} held an event that the training data did not have."
        predictions.attrs["notes"] = [unknown] if rolls.unknown else []
        return predictions
