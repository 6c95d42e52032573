"""`compare text` takes these settings."""

from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar, Literal

from backthrough.errors import InputError
from backthrough.settings.common import CaseSettings, SequenceSettings
from backthrough.settings.options import REQUIRED, column, input_file, option

DEFAULT_FOLDS = 10


def read_threshold(typed: str) -> Literal["f1", "prevalence"] | float:
    """Turn the value of `--threshold` into the name of a rule, or a probability."""
    if (word := typed.strip().lower()) in ("f1", "prevalence"):
        return "f1" if word == "f1" else "prevalence"
    with suppress(ValueError):
        if 0 < (number := float(word.replace(",", "."))) < 1:
            return number
    raise InputError(f"--threshold must be f1, prevalence or a probability between 0 and 1, not {typed!r}.")


@dataclass(frozen=True, kw_only=True)
class TextSettings(SequenceSettings, CaseSettings):
    """Compare cells at coding texts into categories.

    The file has a row for each text. Its codes are in a column for each category (0/1, yes/no or
    x/blank), in one column of separated names or of classes, or in columns for a first and second code.
    """

    unused = ("missing", "dates", "decimal")
    gru_units: ClassVar[int] = 64

    text: str = column(REQUIRED, "The column of texts.")
    labels: tuple[str, ...] = column(
        (), "The column, or columns, of codes; by default all that hold only 0/1, yes/no or x/blank."
    )
    ignore: tuple[str, ...] = column((), "Columns or categories to leave out.")
    separator: str | None = option(None, "What separates the names in a column of codes, if it is not found.")
    counts: bool = option(False, "The categories' columns hold counts, and any above 0 is a yes.")
    same_text: Literal["join", "apart"] | None = option(
        None,
        "Whether rows with the same text are one text with all their codes; by default if the codes always differ.",
    )
    blank_runs: Literal["uncoded", "no"] | None = option(
        None,
        "What a long run of rows with only blanks for codes means; at the sheet's end, by default uncoded.",
    )
    stratum: str | None = column(None, "A column by which to break the scores down, such as the picture.")
    rater: str | None = column(
        None,
        "The column that says who coded a row; or, as A,B, the raters who each have columns of their own.",
    )
    truth: str = option(
        "majority",
        "What counts as right where raters differ: majority, agreed, any, all, first, or a rater's name.",
        placeholder="RULE",
    )
    scales: tuple[str, ...] = option((), "Sums of categories, each as NAME=CATEGORY,CATEGORY; or heckhausen.")
    folds: int | None = option(None, "Parts for cross-validation; by default 10.", at_least=2)
    split_column: str | None = column(None, "A column of train, validation and test, in place of folds.")
    threshold: str | None = option(
        None,
        "Set each threshold to match the prevalence (the default), for the best f1, or at a probability.",
        placeholder="RULE",
    )
    sensitivity: float | None = option(
        None, "Set each threshold to reach this sensitivity.", above=0, at_most=1
    )
    specificity: float | None = option(
        None, "Set each threshold to reach this specificity.", above=0, at_most=1
    )
    encoder: str | None = input_file(
        None, "Let the cells read a frozen Hugging Face encoder, by name or folder.", placeholder="MODEL"
    )
    revision: str | None = option(
        None, "The encoder's branch, tag or commit on the hub; by default the newest.", placeholder="NAME"
    )
    vectors: str | None = input_file(
        None, "Start from a word2vec, GloVe or fastText file, or a Hugging Face model's name or folder."
    )
    freeze_vectors: bool = option(False, "Keep the --vectors as they are, and train only the rest.")
    embedding: int | None = option(
        None, "Numbers for each token; by default 64, or up to 128 with --vectors or --encoder.", at_least=1
    )
    bidirectional: bool = option(True, "Read each text backwards too.")
    pooling: Literal["max", "mean", "last"] = option(
        "max", "How the layer's outputs along a text become one vector."
    )
    max_tokens: int | None = option(
        None,
        "The cells read this many tokens of a text; by default 400, or the encoder's own length.",
        at_least=1,
    )
    batches: Literal["length", "group", "random"] = option(
        "length", "Fill each batch with texts of like length, with whole groups, or at random."
    )
    batch_size: int | None = option(  # type: ignore[assignment]
        None, "Texts in a batch; by default 8 to 64, by the size of the data."
    )
    epochs: int = 4
    dropout: float = option(0.15, "Dropout on the embeddings and on the pooled vector.")

    @property
    def token_limit(self) -> int:
        return self.max_tokens or 400

    def check(self) -> None:
        super().check()
        self.not_both("folds", "split_column")
        self.not_both("sensitivity", "specificity")
        self.not_both("threshold", "sensitivity")
        self.not_both("threshold", "specificity")
        self.not_both("encoder", "vectors")
        if self.threshold is not None:
            read_threshold(self.threshold)
        if self.freeze_vectors and self.vectors is None:
            raise InputError("--freeze-vectors needs --vectors. An --encoder is always frozen.")
        if self.revision is not None and self.encoder is None:
            raise InputError("--revision needs --encoder.")
        if self.truth != "majority" and self.rater is None:
            raise InputError("--truth needs --rater.")
        if self.batches == "group" and self.group is None:
            raise InputError("--batches group needs --group.")
        if self.separator == "":
            raise InputError("--separator cannot be empty.")
