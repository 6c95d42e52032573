"""A user's coded texts, read and dealt into folds."""

from collections import Counter
from dataclasses import replace

import numpy as np

from backthrough.errors import InputError
from backthrough.figures import Section
from backthrough.settings.text import DEFAULT_FOLDS, TextSettings
from backthrough.tasks import Results, Task
from backthrough.tasks.shared.arrays import Indices
from backthrough.tasks.shared.classification import METRICS
from backthrough.tasks.shared.optimisers import WITH_EMBEDDINGS
from backthrough.tasks.shared.splits import Division
from backthrough.tasks.shared.thresholds import Rule, choice_of
from backthrough.tasks.text.baselines import BASELINES
from backthrough.tasks.text.coded import Coded
from backthrough.tasks.text.corpus import read_corpus
from backthrough.tasks.text.fold import TextFold
from backthrough.tasks.text.hypotheses import Duel, conclusions
from backthrough.tasks.text.network import Network
from backthrough.tasks.text.preparation import TextPreparation, length_notes
from backthrough.tasks.text.scales import derived_columns, read_scales
from backthrough.tasks.text.sections import report_sections
from backthrough.tasks.text.tokens import Tokens, split
from backthrough.tasks.text.vocabulary import LEARNED_WIDTH, Pretrained, Vocabulary
from backthrough.wording import counted, quoted

_UPDATES_AN_EPOCH = 150


class TextTask(Task[TextSettings, Network, Indices]):
    preparation_class = TextPreparation
    metrics = tuple(METRICS.values())
    baselines = BASELINES
    blends = True
    loss_name = "cross-entropy"
    optimiser = WITH_EMBEDDINGS

    def __init__(self, data: object, settings: TextSettings) -> None:
        self.settings = settings
        self.corpus = corpus = read_corpus(data, settings, derived_columns(settings.scales))
        self.notes = list(corpus.notes)
        self.scales = read_scales(settings.scales, corpus.categories)
        self.choice = choice_of(corpus.codes)
        self.rule = Rule.of(self.choice, settings.sensitivity, settings.specificity)
        self.division = Division(corpus, settings.folds or DEFAULT_FOLDS, self.notes)
        self.tests = self.division.tests
        self.folds, self.refits = len(self.tests), self.division.given is None

        self.pretrained = None
        if settings.vectors is not None:
            self.pretrained = Pretrained.read(settings.vectors, corpus.texts, settings.embedding)
        tokenizer = self.pretrained.tokenizer if self.pretrained else None
        self.tokens, self.token_names = Tokens.number(split(corpus.texts, tokenizer))
        self._check_texts()

    def _check_texts(self) -> None:
        corpus, counts = self.corpus, np.bincount(self.tokens.ids)
        if counts.max(initial=0) < 2:
            column = quoted(corpus.columns["text"])
            raise InputError(f"No word comes twice in column {column} (--text). Does it hold the texts?")
        self.notes += length_notes(self.tokens, self.settings.max_tokens)
        if repeats := sum(count - 1 for count in Counter(filter(None, corpus.texts)).values()):
            self.notes.append(f"Kept {counted(repeats, 'text')} with the same words as an earlier one.")
        if self.pretrained:
            known = set(self.pretrained.tokens)
            share = counts[[name in known for name in self.token_names]].sum() / counts.sum()
            if not share:
                raise InputError(f"No word of the texts has a vector in {self.settings.vectors} (--vectors).")
            self.notes.append(f"{share:.1%} of the texts' tokens have a pretrained vector.")
        if self.rule.choice != "any":
            self.notes.append("No text has two categories, so no model gives two.")
        self.notes.append(f"{self.division}.")

    def fold(self, index: int) -> TextFold:
        corpus, parts = self.corpus, self.division.split(index)
        vocabulary = Vocabulary.of(self.tokens.take(parts.train), self.token_names, self.pretrained)
        settings = replace(
            self.settings,
            folds=self.folds if self.refits else None,
            embedding=self.pretrained.vectors.shape[1]
            if self.pretrained
            else self.settings.embedding or LEARNED_WIDTH,
            batch_size=self.settings.batch_size or min(64, max(8, len(parts.train) // _UPDATES_AN_EPOCH)),
        )
        preparation = TextPreparation(settings, vocabulary, corpus.categories, self.choice)
        return TextFold(
            settings, preparation, corpus, vocabulary.renumber(self.tokens, self.token_names), parts
        )

    def title(self) -> str:
        categories = counted(len(self.corpus.categories), "category", "categories")
        return f"{counted(len(self.corpus.texts), 'text')} in {categories}"

    def methods(self) -> str:
        settings, rule = self.settings, self.rule
        start = (
            f"started from {settings.vectors}" if settings.vectors else "were learned from the training texts"
        )
        aim = "the best F1"
        for name in ("sensitivity", "specificity"):
            aim = f"a {name} of {share:g}" if (share := getattr(rule, name)) else aim
        decided = f"Each category's threshold was set for {aim} on validation data."
        return (
            f"{self.division}. Embeddings {start}. A recurrent layer read up to "
            f"{settings.max_tokens:,} tokens in {'both directions' if settings.bidirectional else 'one direction'}, "
            f"followed by {settings.pooling} pooling and a logistic output a category. "
            f"{'The likeliest class was chosen.' if rule.choice == 'one' else decided} The blend was a logistic "
            "regression on the cells' logits for each category, fitted on validation data. Scores are means over "
            f"categories, with {'groups' if settings.group else 'texts'} as blocks. The baselines were logistic "
            "regression on the TF-IDF of words and word pairs, and each category's commoner answer (majority)."
        )

    def findings(self, results: Results[Network]) -> list[str]:
        duel = Duel.of(Coded.gather(self.corpus, self.tests, results))
        return conclusions(duel.hypotheses(), duel.names) if duel else []

    def sections(self, results: Results[Network]) -> list[Section]:
        coded = Coded.gather(self.corpus, self.tests, results)
        return report_sections(coded, self.rule, self.scales)
