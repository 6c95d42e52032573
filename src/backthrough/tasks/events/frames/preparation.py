"""A run on frames builds its networks here, and predicts with them."""

import numpy as np
import pandas as pd
import torch

from backthrough.settings import PredictOptions
from backthrough.tasks import CellClass, SavedModel
from backthrough.tasks.events.corpus import Corpus
from backthrough.tasks.events.frames.baselines import BASELINES, Job
from backthrough.tasks.events.frames.models import FrameMixture, FrameNetwork, JointNetwork
from backthrough.tasks.events.frames.rolls import Rolls
from backthrough.tasks.events.predictor import Predictor, replay
from backthrough.tasks.events.preparation import EventsPreparation


class FramePreparation(EventsPreparation):
    baselines, mixture = BASELINES, FrameMixture

    @property
    def job(self) -> Job:
        return Job(len(self.events) + 1, self.settings.joint)

    def build(self, cell: CellClass, hidden: int) -> FrameNetwork:
        return (JointNetwork if self.settings.joint else FrameNetwork)(
            cell, len(self.events) + 1, hidden, self.settings
        )

    def encode(self, corpus: Corpus, *, open_ended: bool = False) -> Rolls:
        return Rolls.of(corpus, self.events, open_ended=open_ended)

    def predict(self, data: object, model: SavedModel[Predictor], options: PredictOptions) -> pd.DataFrame:
        """Give each event's probability in the frame after each piece, or with `replay` in every frame."""
        notes: list[str] = []
        (corpus, rolls), predictor = self.read(data, options, notes), self.predictor(model)
        to_come = rolls.is_last
        wanted = np.flatnonzero(to_come | options.replay)
        chances = np.empty((len(wanted), rolls.width), np.float32)
        nll = np.empty(len(wanted), np.float32)
        for rows, outputs in replay(predictor, rolls):
            if (kept := torch.from_numpy(to_come[rows.numpy()] | options.replay)).any():
                at = np.searchsorted(wanted, rows[kept].numpy())
                chances[at] = predictor.chances(outputs[kept]).numpy()
                nll[at] = predictor.nll(outputs[kept], rolls.targets(rows[kept])).numpy()

        cases = corpus.labels(rolls.owner[wanted]).assign(frame=rolls.position[wanted] + 1)
        if options.replay:
            cases["nll"] = np.where(to_come[wanted], np.nan, nll)
        columns = [f"p({event})" for event in self.events] + ["p_other"]
        predictions = cases.join(pd.DataFrame(chances, columns=columns))
        predictions.attrs["notes"] = notes
        return predictions
