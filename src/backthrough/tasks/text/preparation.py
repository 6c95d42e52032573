"""A run knows its categories and how to read a text, and codes new texts with them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd

from backthrough.errors import InputError
from backthrough.settings import PredictOptions
from backthrough.settings.text import TextSettings, read_threshold
from backthrough.tables.lookup import match_column
from backthrough.tasks import CellClass, Preparation, SavedModel, Shapes
from backthrough.tasks.shared.arrays import Floats, Logits
from backthrough.tasks.shared.blending import blended
from backthrough.tasks.shared.thresholds import Choice, Rule
from backthrough.tasks.shared.words.pretrained import check_vectors
from backthrough.tasks.text.baselines import BASELINES, EMBEDDING, Job, Texts
from backthrough.tasks.text.corpus import are_blank, plain_cells, read_as_written
from backthrough.tasks.text.encoder import Encoder, States
from backthrough.tasks.text.network import Inputs, StateNetwork, TextNetwork, TokenNetwork, network_logits
from backthrough.tasks.text.sheet import Sheet
from backthrough.tasks.text.tokens import UNKNOWN, Tokens, are_written
from backthrough.tasks.text.vocabulary import LEARNED_WIDTH, Vocabulary
from backthrough.wording import counted, quoted

_STATES_AT_ONCE = 256  # So many new texts are encoded and held in memory together.


@dataclass(frozen=True)
class TextPreparation(Preparation[TextSettings, TextNetwork]):
    predict_options: ClassVar[tuple[str, ...]] = ("text", "threshold", "encoder")
    baselines = BASELINES

    reader: Vocabulary | Encoder
    categories: list[str]
    choice: Choice

    @property
    def rule(self) -> Rule:
        settings = self.settings
        threshold = read_threshold(settings.threshold or "f1")
        return Rule.of(self.choice, settings.sensitivity, settings.specificity, threshold)

    @property
    def sheet(self) -> Sheet:
        return Sheet(self.settings, self.categories, self.rule.choice)

    def check(self) -> None:
        if isinstance(known := self.reader, Vocabulary):
            check_vectors(known.tokens, known.vectors, known.tokenizer)

    @property
    def job(self) -> Job:
        return Job(len(self.categories), self.rule.choice != "any", isinstance(self.reader, Encoder))

    def fitted_shapes(self) -> Shapes:
        count = len(self.categories)
        each: Shapes = dict.fromkeys(["thresholds", "thresholds_f1", "thresholds_prevalence"], (count,))
        return each | {"blend": (count, None)}

    def build(self, cell: CellClass, hidden: int) -> TextNetwork:
        reader, settings, count = self.reader, self.settings, len(self.categories)
        width = settings.embedding or LEARNED_WIDTH
        if isinstance(reader, Encoder):
            return StateNetwork(
                cell, hidden, encoder=reader, width=width, categories=count, settings=settings
            )
        return TokenNetwork(
            cell,
            hidden,
            learned=reader.learned,
            width=width if reader.vectors is None else reader.vectors.shape[1],
            categories=count,
            vectors=reader.vectors,
            settings=settings,
        )

    def count_weights(self, model: TextNetwork) -> int:
        """Count the layer and the head. What turns a token into the layer's input is the same for every cell."""
        return sum(weight.numel() for part in (model.recurrent, model.head) for weight in part.parameters())

    def predict(self, data: object, model: SavedModel[TextNetwork], options: PredictOptions) -> pd.DataFrame:
        """Return the file's own columns, and then each text's words, codes, scales and probabilities."""
        if options.replay:
            raise InputError("--replay is for series and events. Every text is coded without it.")
        rule, thresholds = self._chosen_rule(model, options.threshold)
        if options.encoder is not None:
            if not isinstance(self.reader, Encoder):
                raise InputError("The run was made without --encoder, so its models cannot use one.")
            self.reader.confirm(options.encoder)
        column, group = options.text or self.settings.text, self.settings.group
        table = read_as_written(data, options, [column])
        texts = plain_cells(table, table.column(column, "--text"), "--text").tolist()
        notes = list(table.notes)
        if group is not None:
            if not match_column(table.frame.columns, group):
                notes.append(f"There is no column {quoted(group)}, so there are no totals.")
            elif (blank := are_blank(table.frame[table.column(group, "--group")])).any():
                notes.append(
                    f"Column {quoted(group)} is empty in {counted(int(blank.sum()), 'row')}, first at "
                    f"{table.where(int(blank.argmax()))}, so there are no totals. Merged cells count only once."
                )

        logits = self.new_logits(model, texts, notes)
        written = are_written(texts)[:, None]
        if empty := int((~written).sum()):
            notes.append(f"Kept {counted(empty, 'empty text')}, with no code.")
        decisions = rule.decide(logits, thresholds) & written
        probabilities = rule.probabilities(logits) * written
        predictions = self.sheet.coded(table.frame, texts, decisions, probabilities, notes)
        predictions.attrs["notes"] = notes
        return predictions

    def totals(self, predictions: pd.DataFrame) -> pd.DataFrame | None:
        return self.sheet.totals(predictions)

    def new_logits(self, model: SavedModel[TextNetwork], texts: Sequence[str], notes: list[str]) -> Logits:
        """Run a model on texts that the run has not read."""
        reader, limit = self.reader, self.settings.token_limit
        if isinstance(reader, Vocabulary):
            tokens = reader.encode(texts)
            notes += length_notes(tokens, limit)
            if len(tokens.ids):
                notes.append(f"{np.mean(tokens.ids == UNKNOWN):.0%} of the tokens are unknown to the cells.")
            return self.logits(model, texts, tokens)
        if not (model.network or model.members or model.name == EMBEDDING) or not texts:
            return self.logits(model, texts, None)
        tokens, cut = reader.load().tokenise(texts, limit)
        notes += cut_notes(cut, limit)
        logits, order = np.empty((len(texts), len(self.categories)), np.float32), np.argsort(tokens.lengths)
        for rows in np.array_split(order, -(-len(order) // _STATES_AT_ONCE)):
            states = States.of(reader, tokens.take(rows), kept=False)
            logits[rows] = self.logits(model, [texts[row] for row in rows], states)
        return logits

    def logits(self, model: SavedModel[TextNetwork], texts: Sequence[str], inputs: Inputs | None) -> Logits:
        """Run a model of any kind on texts. Only the networks and `embedding` need them as `inputs` too."""
        fitted = model.fitted
        if not texts:
            return np.empty((0, len(self.categories)), np.float32)
        if model.network is not None:
            assert inputs is not None
            return network_logits(model.network, inputs, self.settings.token_limit)
        if model.kind == "blend":
            return blended(fitted["blend"], [self.logits(each, texts, inputs) for each in model.members])
        logits: Logits = self.baseline(model.name).predictor(self.job, fitted)(Texts(texts, inputs))
        return logits

    def _chosen_rule(self, model: SavedModel[TextNetwork], threshold: str | None) -> tuple[Rule, Floats]:
        rule = self.rule if threshold is None else Rule(self.rule.choice, threshold=read_threshold(threshold))
        if rule == self.rule or not isinstance(rule.threshold, str):
            return rule, model.fitted["thresholds"]
        if f"thresholds_{rule.threshold}" not in model.fitted:
            raise InputError(
                f"The run holds no thresholds for {rule.threshold}. Give --threshold a probability, or compare again."
            )
        return rule, model.fitted[f"thresholds_{rule.threshold}"]


def length_notes(tokens: Tokens, limit: int) -> list[str]:
    notes = cut_notes(int(np.count_nonzero(tokens.lengths > limit)), limit)
    return [f"{note} The longest has {tokens.lengths.max():,}." for note in notes]


def cut_notes(cut: int, limit: int) -> list[str]:
    if not cut:
        return []
    return [
        f"The cells read only the first {limit:,} tokens of {counted(cut, 'longer text')} (--max-tokens)."
    ]
