"""A user's pieces, read and split."""

import numpy as np

from backthrough.errors import InputError
from backthrough.figures import Section
from backthrough.settings.events import EventsSettings
from backthrough.stats import Metric
from backthrough.tasks import Results, Task
from backthrough.tasks.events import charts
from backthrough.tasks.events.fold import ENOUGH_PIECES, EventsFold
from backthrough.tasks.events.models import BASELINES, Network
from backthrough.tasks.events.preparation import EventsPreparation
from backthrough.tasks.events.reading import UNSPLIT, Piece, read_parts
from backthrough.tasks.events.rolls import Rolls
from backthrough.tasks.shared.arrays import Indices
from backthrough.tasks.shared.splits import PARTS, draw_parts
from backthrough.wording import counted

MOST_EVENTS = 10_000


class EventsTask(Task[EventsSettings, Network, Indices]):
    preparation_class = EventsPreparation
    metrics = (
        Metric("nll", "NLL", "nats a frame"),
        Metric("frame_accuracy", "frame accuracy", higher_is_better=True),
    )
    baselines = trivial = BASELINES
    loss_name = "NLL (nats a frame)"

    def __init__(self, data: object, settings: EventsSettings) -> None:
        self.settings, self.notes = settings, []
        given = read_parts(data, settings.encoding)
        parts = {part: [piece for piece in pieces if piece] for part, pieces in given.items()}
        if empty := sum(map(len, given.values())) - sum(map(len, parts.values())):
            self.notes.append(f"Left out {counted(empty, 'piece')} with no frames.")
        parts = self._split(parts)
        preparation = EventsPreparation(settings, _events(parts["train"]))
        train, validation, test = (Rolls.of(parts[part], preparation.events) for part in PARTS)
        self.split = EventsFold(settings, preparation, train, validation, test)

        self.notes.append(f"{self._sizes()}.")
        if unknown := validation.unknown + test.unknown:
            self.notes.append(
                f"Events that the training part does not have are scored as one event, in "
                f"{counted(unknown, 'validation or test frame')}."
            )

    def _split(self, parts: dict[str, list[Piece]]) -> dict[str, list[Piece]]:
        """Fill in the parts that the data does not name, with whole pieces."""
        pool = parts.get(UNSPLIT) or parts.get("train")
        if not pool:
            raise InputError("The data has no frames to train on.")
        missing = [part for part in PARTS[1:] if not parts.get(part)]
        if not missing:
            return parts
        if len(pool) <= len(missing):
            raise InputError(
                f"{counted(len(pool), 'piece')} cannot be split for training, validation and test. Cut a "
                'long sequence into pieces: the earlier under "train", the later under "valid" and "test".'
            )
        ranks = np.argsort(np.random.default_rng(0).permutation(len(pool))[::-1])
        drawn = draw_parts(ranks, missing, "piece", self.notes)
        return parts | {part: [pool[at] for at in chosen] for part, chosen in drawn.items()}

    def _sizes(self) -> str:
        split = self.split
        train, validation, test = (
            f"{counted(len(rolls.lengths), 'piece')} ({counted(rolls.frames, 'frame')})"
            for rolls in (split.train, split.validation, split.test)
        )
        return f"Training has {train}, validation {validation} and test {test}"

    def fold(self, index: int) -> EventsFold:
        return self.split

    def title(self) -> str:
        return f"The next frame, out of {counted(len(self.split.preparation.events), 'event')}"

    def pooling(self) -> str:
        return f"A fit's scores pool the {counted(self.split.test.frames, 'test frame')}."

    def methods(self, results: Results[Network]) -> str:
        settings = self.settings
        cut = f"cut every {settings.truncate} frames or fewer" if settings.truncate else "not truncated"
        blocks = "pieces" if len(self.split.test.lengths) >= ENOUGH_PIECES else "stretches of frames"
        return (
            f"{self._sizes()}. There were {counted(len(self.split.preparation.events), 'distinct event')}. "
            "Each frame, the first included, was predicted from those before it, by a "
            "recurrent layer and one logistic output an event, which also had a direct weight from that "
            "event's last value. The score is the negative "
            f"log-likelihood of a frame, averaged over all test frames, with {blocks} as blocks. Batches "
            f"held pieces of like length, and the gradient was {cut}. The baselines were each event's "
            "frequency, and its frequency given whether it was on in the frame before (persistence)."
        )

    def sections(self, results: Results[Network]) -> list[Section]:
        return charts.sections(results, self.split)


def _events(pieces: list[Piece]) -> list[str]:
    """The distinct events: numbers in their order, then names in theirs."""
    events = {event for piece in pieces for frame in piece for event in frame}
    if not events:
        raise InputError("Every training frame is empty, so there is nothing to predict.")
    if len(events) > MOST_EVENTS:
        raise InputError(
            f"The training part has {len(events):,} distinct events, and the limit is {MOST_EVENTS:,}. "
            "Merge the rare ones, and check that no time or ID is among them."
        )
    numbers = {event for event in events if event.removeprefix("-").isdecimal()}
    return sorted(numbers, key=lambda event: (float(event), event)) + sorted(events - numbers)
