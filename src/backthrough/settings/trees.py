"""`compare trees` takes these settings."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from backthrough.errors import InputError
from backthrough.settings.common import Settings
from backthrough.settings.options import column, input_file, option


@dataclass(frozen=True, kw_only=True)
class TreesSettings(Settings):
    """Compare cells at classifying trees and terms.

    The file holds labelled brackets, as in (3 (2 good) (2 film)). Or it is a table with a column of terms,
    as in f(X,g(a,Y)), and a column of their classes.
    """

    unused = ("missing", "dates", "decimal")
    gru_units: ClassVar[int] = 64

    term: str | None = column(None, "The column of terms, if the file is a table.")
    label: str | None = column(None, "The column of their classes.")
    validation: str | None = input_file(
        None, "A file like the first, to choose epochs and models on; by default 15% of the first."
    )
    test: str | None = input_file(
        None, "A file like the first, to score the models on; by default 15% of the first."
    )
    keep_case: bool = option(False, "Do not lower-case the words in brackets. Terms always keep their case.")
    embedding: int = option(64, "Numbers for each symbol.", at_least=1)
    mode: Literal["mini-batch", "batch", "online"] = option(
        "mini-batch", "Update after each batch, once an epoch, or after each structure."
    )
    cells: tuple[str, ...] = option(
        ("rnn", "lstm", "gru"), "Cells to compare: rnn, lstm, gru, child-sum, lraam, or file.py:Class."
    )
    epochs: int | None = option(  # type: ignore[assignment]
        None, "The most passes over the training data; by default 4 to 200, by the size of the data."
    )
    patience: int | None = option(  # type: ignore[assignment]
        None, "Stop after this many epochs without a better validation score; by default half of them."
    )
    batch_size: int | None = option(  # type: ignore[assignment]
        None, "Structures in a mini-batch; by default 32."
    )
    learning_rate: float = 1e-2
    dropout: float | None = option(  # type: ignore[assignment]
        None, "Dropout on the symbols and the classified states; by default 0.3, or 0.1 under 1,000 symbols."
    )

    def check(self) -> None:
        super().check()
        if (self.term is None) != (self.label is None):
            raise InputError("A table of terms needs both --term and --label.")
        if self.mode != "mini-batch" and self.batch_size is not None:
            raise InputError(f"--mode {self.mode} takes no --batch-size.")
