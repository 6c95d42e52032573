"""`compare trees` takes these settings."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from backthrough.errors import InputError
from backthrough.settings.common import CaseSettings
from backthrough.settings.options import column, input_file, option

BOTH_COLUMNS = "A table of terms needs both --term and --label."


@dataclass(frozen=True, kw_only=True)
class TreesSettings(CaseSettings):
    """Compare cells at predicting classes or numbers for trees and terms, or for their nodes.

    The file holds labelled brackets, as in (3 (2 good) (2 film)), CoNLL-U or nested JSON. Or it is a table with
    a column of terms, as in f(X,g(a,Y)), or of Penn brackets, and a column of their targets.
    """

    unused = ("dates",)
    gru_units: ClassVar[int] = 64

    term: str | None = column(
        None, "A table's column of structures. In CoNLL-U the column of symbols, and in JSON their key."
    )
    label: str | None = column(None, "The column, comment or key that holds the targets.")
    target: str | None = column(None, "The same as --label, for targets that are numbers.")
    kind: Literal["classes", "numbers"] | None = option(
        None, "What the targets are; by default numbers if they have fractions, or over 20 values with gaps."
    )
    tags: bool = option(
        False,
        "In a file of brackets, only the outermost begins with a target, and the other tags are inputs.",
    )
    folds: int | None = option(
        None, "Cross-validate over this many parts, in place of one split.", at_least=2
    )
    validation: str | None = input_file(
        None, "A file like the first, to choose epochs and models on; by default 15% of the first."
    )
    test: str | None = input_file(
        None, "A file like the first, to score the models on; by default 15% of the first."
    )
    keep_case: bool = option(False, "Do not lower-case the words in brackets and CoNLL-U.")
    vectors: str | None = input_file(
        None, "Start from a word2vec, GloVe or fastText file, or a Hugging Face model's name or folder."
    )
    freeze_vectors: bool = option(False, "Keep the --vectors as they are, and train only the rest.")
    embedding: int | None = option(
        None, "Numbers for each symbol; by default 64, or up to 128 with --vectors.", at_least=1
    )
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

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.embedding is None and self.vectors is None:
            object.__setattr__(self, "embedding", 64)

    @property
    def outcome(self) -> str | None:
        """Name the column, comment or key of the targets."""
        return self.target if self.label is None else self.label

    def check(self) -> None:
        super().check()
        self.not_both("label", "target")
        self.not_both("folds", "test")
        self.not_both("folds", "validation")
        if self.term is not None and self.outcome is None:
            raise InputError(BOTH_COLUMNS)
        if self.target is not None and self.kind == "classes":
            raise InputError("--target is for numbers. For classes, give --label.")
        if self.freeze_vectors and self.vectors is None:
            raise InputError("--freeze-vectors needs --vectors.")
        if self.mode != "mini-batch" and self.batch_size is not None:
            raise InputError(f"--mode {self.mode} takes no --batch-size.")
