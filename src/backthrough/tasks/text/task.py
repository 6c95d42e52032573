"""A user's coded texts, read and dealt into folds."""

from collections import Counter
from typing import Any

import numpy as np

from backthrough.errors import InputError
from backthrough.figures import Section
from backthrough.settings.text import DEFAULT_FOLDS, TextSettings
from backthrough.stats import Metric
from backthrough.tasks import Results, Task
from backthrough.tasks.text.baselines import BASELINES
from backthrough.tasks.text.coded import Coded
from backthrough.tasks.text.corpus import read_corpus
from backthrough.tasks.text.decisions import Rule, choice_of
from backthrough.tasks.text.fold import TextFold
from backthrough.tasks.text.hypotheses import Duel, conclusions
from backthrough.tasks.text.preparation import Codebook, length_notes
from backthrough.tasks.text.scales import read_scales
from backthrough.tasks.text.sections import report_sections
from backthrough.tasks.text.splits import HELD_OUT, given_split, hold_out, make_folds
from backthrough.tasks.text.tokens import Tokens, split
from backthrough.tasks.text.vocabulary import Pretrained, Vocabulary
from backthrough.wording import counted, quoted

_SCORES = {
    "macro_f1": "macro-F1",
    "auroc": "AUROC",
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "accuracy": "accuracy",
    "average_precision": "average precision",
    "kappa": "kappa",
}


class TextTask(Task):
    preparation_class = Codebook
    metrics = tuple(Metric(key, label, higher_is_better=True) for key, label in _SCORES.items())
    baselines = BASELINES
    blends = True
    loss_name = "cross-entropy"
    optimiser = "AdamW, and Adagrad for the embeddings, on a one-cycle schedule"
    settings: TextSettings

    def __init__(self, data: Any, settings: TextSettings) -> None:
        self.settings = settings
        self.corpus = corpus = read_corpus(data, settings)
        self.notes = list(corpus.notes)
        self.scales = read_scales(settings.scales, corpus.categories)
        self.choice = choice_of(corpus.codes)
        self.given = None if corpus.parts is None else given_split(corpus, self.notes)
        if self.given is None:
            self.folds, self.refits = settings.folds or DEFAULT_FOLDS, True
            fold_of = make_folds(corpus, self.folds)
            self.tests = [np.flatnonzero(fold_of == index) for index in range(self.folds)]
        else:
            self.tests = [self.given.test]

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
        if Rule.of(self.choice, self.settings).choice != "any":
            self.notes.append("No text has two categories, so no model gives two.")
        self.notes.append(f"{self._division()}.")

    def fold(self, index: int) -> TextFold:
        """After the folds comes one with no test part, for the final model."""
        corpus, parts = self.corpus, self.given
        if parts is None:
            test = self.tests[index] if index < self.folds else np.empty(0, np.intp)
            parts = hold_out(corpus, np.setdiff1d(np.arange(len(corpus.texts)), test), test)
        vocabulary = Vocabulary.of(self.tokens.take(parts.train), self.token_names, self.pretrained)
        codebook = Codebook(self.settings, vocabulary, corpus.categories, self.choice)
        tokens = vocabulary.renumber(self.tokens, self.token_names)
        return TextFold(
            self.settings, codebook, corpus, tokens, parts, kept=not self.refits or index == self.folds
        )

    def title(self) -> str:
        categories = counted(len(self.corpus.categories), "category", "categories")
        return f"{counted(len(self.corpus.texts), 'text')} in {categories}"

    def _division(self) -> str:
        if self.given is not None:
            train, validation, test = map(len, self.given)
            return f"Training has {counted(train, 'text')}, validation {validation:,} and test {test:,}"
        sizes = sorted({len(test) for test in self.tests})
        span = f"{sizes[0]:,} to " * (len(sizes) > 1) + counted(sizes[-1], "text")
        groups = f" They split none of the {self.corpus.groups.max() + 1:,} groups." * self.corpus.grouped
        return (
            f"The {self.folds} folds hold {span} each, and are balanced over the categories.{groups} Each time, "
            f"{HELD_OUT:.0%} of the other folds is held out for validation"
        )

    def methods(self) -> str:
        settings, rule = self.settings, Rule.of(self.choice, self.settings)
        start = (
            f"started from {settings.vectors}" if settings.vectors else "were learned from the training texts"
        )
        aim = "the best F1"
        for name in ("sensitivity", "specificity"):
            aim = f"a {name} of {share:g}" if (share := getattr(rule, name)) else aim
        decided = f"Each category's threshold was set for {aim} on validation data."
        return (
            f"{self._division()}. Embeddings {start}. A recurrent layer read up to "
            f"{settings.max_tokens:,} tokens in {'both directions' if settings.bidirectional else 'one direction'}, "
            f"followed by {settings.pooling} pooling and a logistic output a category. "
            f"{'The likeliest class was chosen.' if rule.choice == 'one' else decided} The blend was a logistic "
            "regression on the cells' logits for each category, fitted on validation data. Scores are means over "
            f"categories, with {'groups' if settings.group else 'texts'} as blocks. The baselines were logistic "
            "regression on the TF-IDF of words and word pairs, and each category's commoner answer (majority)."
        )

    def findings(self, results: Results) -> list[str]:
        duel = Duel.of(Coded.gather(self.corpus, self.tests, results))
        return conclusions(duel.hypotheses(), duel.names) if duel else []

    def sections(self, results: Results) -> list[Section]:
        coded = Coded.gather(self.corpus, self.tests, results)
        return report_sections(coded, Rule.of(self.choice, self.settings), self.scales)
