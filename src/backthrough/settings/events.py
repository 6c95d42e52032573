"""`compare events` takes these settings."""

from dataclasses import dataclass
from typing import ClassVar

from backthrough.settings.common import StreamSettings
from backthrough.settings.options import option


@dataclass(frozen=True, kw_only=True)
class EventsSettings(StreamSettings):
    """Predict the next frame in sequences of event sets, such as piano rolls.

    The file is JSON: a list of pieces, each a list of frames, each a list of events (whole numbers or
    names). To fix the split, give three such lists under "train", "valid" and "test".
    """

    unused = ("missing", "dates", "decimal", "sheet")
    gru_units: ClassVar[int] = 96

    epochs: int = 30
    patience: int = 15
    batch_size: int = option(8, "Pieces in a batch.")
    learning_rate: float = 1e-2
    dropout: float = option(0.2, "Dropout on the recurrent layer's input and output.")
    truncate: int | None = option(
        128, "Carry the state along long pieces, and cut the gradient every this many frames."
    )
