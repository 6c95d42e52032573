"""The vocabulary and categories that a run knows, and the coding of new texts with them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import msgspec
import numpy as np
import pandas as pd

from backthrough.errors import InputError
from backthrough.settings import PredictOptions
from backthrough.settings.text import TextSettings
from backthrough.tables.lookup import match_column, unique_names
from backthrough.tasks import Arrays, CellClass, Preparation, SavedModel, Shapes, check_shapes
from backthrough.tasks.shared.arrays import Codes, Logits
from backthrough.tasks.shared.blending import blended
from backthrough.tasks.shared.thresholds import Choice, Rule
from backthrough.tasks.text.baselines import baseline_logits
from backthrough.tasks.text.corpus import plain_cells, read_as_written, require_filled
from backthrough.tasks.text.growth import check_tokenizer
from backthrough.tasks.text.network import Network, network_logits
from backthrough.tasks.text.scales import read_scales
from backthrough.tasks.text.tokens import UNKNOWN, Tokens, count_words
from backthrough.tasks.text.vocabulary import LEARNED_WIDTH, Vocabulary
from backthrough.wording import counted, listed, quoted


@dataclass(frozen=True)
class TextPreparation(Preparation[TextSettings, Network]):
    vocabulary: Vocabulary
    categories: list[str]
    choice: Choice

    @property
    def rule(self) -> Rule:
        return Rule.of(self.choice, self.settings.sensitivity, self.settings.specificity)

    def save(self) -> tuple[Mapping[str, object], Arrays]:
        known = self.vocabulary
        values = {"tokens": known.tokens, "learned": known.learned, "tokenizer": known.tokenizer}
        arrays: Arrays = {} if known.vectors is None else {"vectors": known.vectors.astype(np.float16)}
        return {"categories": self.categories, "choice": self.choice, **values}, arrays

    @classmethod
    def restore(cls, settings: TextSettings, values: Mapping[str, object], arrays: Arrays) -> Self:
        tokens, categories = (msgspec.convert(values[name], list[str]) for name in ("tokens", "categories"))
        tokenizer = msgspec.convert(values["tokenizer"], str | None)
        if tokenizer is not None:
            check_tokenizer(tokenizer)
        check_shapes(arrays, {"vectors": (len(tokens), None)})
        vectors = arrays["vectors"].astype(np.float32) if arrays else None
        vocabulary = Vocabulary(tokens, msgspec.convert(values["learned"], int), vectors, tokenizer)
        return cls(settings, vocabulary, categories, msgspec.convert(values["choice"], Choice))

    def fitted_shapes(self) -> Shapes:
        count = len(self.categories)
        tfidf: Shapes = {"terms": (None,), "idf": (None,), "weights": (None, count), "bias": (count,)}
        return tfidf | {"thresholds": (count,), "blend": (count, None)}

    def build(self, cell: CellClass, hidden: int) -> Network:
        vectors = self.vocabulary.vectors
        return Network(
            cell,
            hidden,
            learned=self.vocabulary.learned,
            width=(self.settings.embedding or LEARNED_WIDTH) if vectors is None else vectors.shape[1],
            categories=len(self.categories),
            vectors=vectors,
            settings=self.settings,
        )

    def predict(self, data: object, model: SavedModel[Network], options: PredictOptions) -> pd.DataFrame:
        """The file's own columns, then each text's words, codes, scales and probabilities."""
        if options.replay:
            raise InputError("--replay is for series and events. Every text is coded without it.")
        settings = self.settings
        table = read_as_written(data, options, [settings.text])
        texts = plain_cells(table, table.column(settings.text, "--text"), "--text").tolist()
        tokens = self.vocabulary.encode(texts)
        notes = table.notes + length_notes(tokens, settings.max_tokens)
        if len(tokens.ids):
            notes.append(f"{np.mean(tokens.ids == UNKNOWN):.0%} of the tokens are unknown to the cells.")
        if settings.group is not None:
            if match_column(table.frame.columns, settings.group):
                require_filled(table, table.column(settings.group, "--group"), "--group")
            else:
                notes.append(f"There is no column {quoted(settings.group)}, so there are no totals.")

        logits = self.logits(model, texts, tokens)
        decisions = self.rule.decide(logits, model.fitted["thresholds"])
        values = [np.array([count_words(text) for text in texts]), *self._points(decisions)]
        values += list(self.rule.probabilities(logits).round(6).T)
        if self.rule.choice != "any":
            values.append(np.where(decisions.any(1), np.array(self.categories)[decisions.argmax(1)], ""))
        own = pd.DataFrame(dict(zip(self._headings(), values, strict=False)))
        if taken := [name for name in table.frame.columns if name in own]:
            notes.append(f"Added '(given)' to the file's own {listed(map(quoted, taken), 3)}.")
        given = table.frame.rename(columns={name: f"{name} (given)" for name in taken})
        predictions = pd.concat([given.set_axis(unique_names(given.columns, []), axis=1), own], axis=1)
        predictions.attrs["notes"] = notes
        return predictions

    def totals(self, predictions: pd.DataFrame) -> pd.DataFrame | None:
        """Each group's texts, words, codes and scales."""
        group = match_column(predictions.columns, self.settings.group) if self.settings.group else []
        if not group:
            return None
        summed = self._headings()[: -len(self.categories) - 1]
        groups = predictions.groupby(group[0], sort=False)
        totals = pd.concat([groups.size(), groups[summed].sum()], axis=1)
        count = unique_names([*group, *summed, "texts"], [])[-1]
        return totals.set_axis([count, *summed], axis=1).reset_index()

    def logits(self, model: SavedModel[Network], texts: Sequence[str], tokens: Tokens) -> Logits:
        """Run a model of any kind on texts, which are given both as written and as tokens."""
        if model.network is not None:
            return network_logits(model.network, tokens, self.settings.max_tokens)
        if model.kind == "blend":
            return blended(
                model.fitted["blend"], [self.logits(each, texts, tokens) for each in model.members]
            )
        return baseline_logits(model.fitted, texts)

    def _points(self, codes: Codes) -> list[np.ndarray]:
        scales = read_scales(self.settings.scales, self.categories)
        themes = [scale.has_theme(codes) for scale in scales if scale.theme]
        return [each.astype(np.int64) for each in (*codes.T, *themes, *(s.score(codes) for s in scales))]

    def _headings(self) -> list[str]:
        """Of words, `_points`, probabilities and the class. None takes the text's or the group's name."""
        scales = read_scales(self.settings.scales, self.categories)
        points = [*self.categories, *(s.theme for s in scales if s.theme), *(s.name for s in scales)]
        roles = [self.settings.text, *filter(None, [self.settings.group])]
        probabilities = [f"p({name})" for name in self.categories]
        *rest, words = unique_names([*roles, *points, *probabilities, "class", "words"], [])[len(roles) :]
        return [words, *rest]


def length_notes(tokens: Tokens, limit: int) -> list[str]:
    notes = []
    if empty := int(np.count_nonzero(tokens.lengths == 0)):
        notes.append(f"Kept {counted(empty, 'empty text')}.")
    if long := int(np.count_nonzero(tokens.lengths > limit)):
        notes.append(
            f"The cells read only the first {limit:,} tokens of {counted(long, 'longer text')} (--max-tokens). "
            f"The longest has {tokens.lengths.max():,}."
        )
    return notes
