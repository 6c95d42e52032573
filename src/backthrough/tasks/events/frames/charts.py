"""The report draws a piece beside what a model expected of it."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch

from backthrough.figures import Heatmap
from backthrough.tasks.events.frames.models import FrameModel
from backthrough.tasks.events.frames.rolls import Rolls

_SHOWN_FRAMES = 64
_SHOWN_EVENTS = 24


@torch.no_grad()
def roll_beside_prediction(model: FrameModel, name: str, test: Rolls, events: Sequence[str]) -> Heatmap:
    read, wanted = test.stretch(np.array([0]), np.arange(min(_SHOWN_FRAMES, test.lengths[0])))
    expected = model.chances(model.steps(test.inputs(read))[0][0])
    rolls = {"What happened": test.targets(wanted)[0], f"What {name} expected": expected}
    shown = sum(roll.sum(0) for roll in rolls.values())
    columns = sorted(np.argsort(-np.asarray(shown), kind="stable")[:_SHOWN_EVENTS], reverse=True)
    names = [*events, "(any other)"]
    return Heatmap(
        name="roll",
        title="The start of the first test piece",
        note="Each frame is predicted from those before it. Where the two pictures match, the model saw it "
        "coming; where the second lags a frame behind, it only repeats. The likeliest events are shown.",
        data=pd.DataFrame(
            [
                (panel, frame + 1, names[column], chance)
                for panel, roll in rolls.items()
                for column in columns
                for frame, chance in enumerate(roll[:, column].tolist())
            ],
            columns=["panel", "frame", "event", "probability"],
        ),
        x="frame",
        y="event",
        value="probability",
        panel="panel",
        x_title="Frame",
        y_title="Event",
        value_title="Probability",
    )
