"""The task reads a user's coded texts, and deals them into folds."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from backthrough.errors import InputError
from backthrough.figures import Section
from backthrough.settings.text import TextSettings, read_threshold
from backthrough.stats import Subject
from backthrough.tasks import Results, Task
from backthrough.tasks.shared.arrays import Floats, Indices
from backthrough.tasks.shared.blending import blend_methods
from backthrough.tasks.shared.division import for_reading
from backthrough.tasks.shared.optimisers import WITH_EMBEDDINGS
from backthrough.tasks.shared.splits import PARTS
from backthrough.tasks.shared.targets import Categories
from backthrough.tasks.shared.thresholds import Choice, Rule, choice_of
from backthrough.tasks.shared.words.pretrained import PRETRAINED_WIDTH, Pretrained
from backthrough.tasks.shared.words.splitting import split
from backthrough.tasks.text.baselines import Job
from backthrough.tasks.text.coded import Coded
from backthrough.tasks.text.corpus import Corpus, read_corpus
from backthrough.tasks.text.division import divide_texts
from backthrough.tasks.text.encoder import Encoder, States
from backthrough.tasks.text.fold import TextFold
from backthrough.tasks.text.methods import describe_methods
from backthrough.tasks.text.network import Inputs, TextNetwork
from backthrough.tasks.text.paper.hypotheses import CellPair, describe_hypotheses
from backthrough.tasks.text.preparation import TextPreparation, cut_notes, length_notes
from backthrough.tasks.text.scales import derived_columns, read_scales
from backthrough.tasks.text.sections import report_sections
from backthrough.tasks.text.sections.errors_by_category import worst_categories
from backthrough.tasks.text.tokens import Tokens
from backthrough.tasks.text.usability import Usability
from backthrough.tasks.text.vocabulary import LEARNED_WIDTH, Vocabulary
from backthrough.wording import counted, quoted

_BLEND = "a logistic regression for each category on the logits"
_UPDATES_AN_EPOCH = 150
_TRY_AN_ENCODER = (
    "No pretrained encoder was tried, and on a few thousand texts one usually gains more than any choice of cell: "
    "add `--encoder sentence-transformers/all-MiniLM-L6-v2` for English, or "
    "`--encoder sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2` for other languages."
)


class TextTask(Task[TextSettings, TextNetwork, Indices]):
    preparation_class = TextPreparation
    metrics = Categories.metrics
    loss_name = "cross-entropy"

    def __init__(self, data: object, settings: TextSettings) -> None:
        self.settings = settings
        corpus = read_corpus(data, for_reading(settings), derived_columns(settings.scales))
        self.notes = list(corpus.notes)
        self.scales = read_scales(settings.scales, corpus.categories)
        self.choice = _choice(corpus)
        # With one class a text, the likeliest class already gives as many codes as the raters did.
        aimed = settings.sensitivity or settings.specificity
        self.threshold = settings.threshold or (
            None if aimed else "f1" if self.choice == "one" else "prevalence"
        )
        threshold = read_threshold(self.threshold or "f1")
        self.rule = Rule.of(self.choice, settings.sensitivity, settings.specificity, threshold)
        self.corpus, self.division = divide_texts(corpus, settings, self.notes)
        self.tests = self.division.tests
        self.folds = len(self.tests)
        self.offer(
            TextPreparation.baselines,
            Job(len(corpus.categories), self.rule.choice != "any", settings.encoder is not None),
        )
        if settings.encoder is None and not settings.freeze_vectors:
            self.optimiser = WITH_EMBEDDINGS

        self.pretrained, self.states, self.limit = None, None, settings.token_limit
        if settings.vectors is not None:
            words = (word for text in split(corpus.texts, None) for word in text)
            self.pretrained = Pretrained.read(settings.vectors, words, settings.embedding)
        tokenizer = self.pretrained.tokenizer if self.pretrained else None
        self.tokens, self.token_names = Tokens.number(split(corpus.texts, tokenizer))
        self._check_texts()
        if settings.encoder is None:
            self.notes += length_notes(self.tokens, self.limit)
        else:
            self.states = self._open_encoder(settings.encoder)
        if self.rule.choice != "any":
            self.notes.append("No text has two categories, so no model gives two.")
        self.notes.append(self.division.sentence)

    def _check_texts(self) -> None:
        counts = np.bincount(self.tokens.ids)
        if counts.max(initial=0) < 2:
            column = quoted(self.corpus.columns["text"])
            raise InputError(f"No word comes twice in column {column} (--text). Does it hold the texts?")
        if self.pretrained:
            known = set(self.pretrained.tokens)
            share = counts[[name in known for name in self.token_names]].sum() / counts.sum()
            if not share:
                raise InputError(f"No word of the texts has a vector in {self.settings.vectors} (--vectors).")
            self.notes.append(f"{share:.1%} of the texts' tokens have a pretrained vector.")

    def _open_encoder(self, name: str) -> States:
        encoder = Encoder.named(name, self.settings.revision)
        self.limit = min(
            self.settings.max_tokens or encoder.conventions.length or self.limit, encoder.most_tokens
        )
        tokens, cut = encoder.load().tokenise(self.corpus.texts, self.limit)
        states = States.of(encoder, tokens, named=True)
        self.notes.append(f"The cells read {len(tokens.ids):,} tokens through the frozen encoder {encoder}.")
        self.notes += cut_notes(cut, self.limit)
        return states

    def groundwork(self, device: str) -> Iterator[tuple[str, float]]:
        for share in self.states.fill(device) if self.states else ():
            yield "Encoding the texts", share

    def fold(self, index: int) -> TextFold:
        given, parts = self.settings, self.division.split(index)
        reader: Vocabulary | Encoder
        inputs: Inputs
        if self.states:
            reader, inputs = self.states.encoder, self.states
            width, revision = given.embedding or min(PRETRAINED_WIDTH, reader.width), reader.revision
        else:
            untested = self.tokens.take(np.concatenate([parts.train, parts.validation])).ids
            pretrained = self.pretrained and self.pretrained.among(
                self.token_names[at] for at in np.unique(untested)
            )
            reader = Vocabulary.of(self.tokens.take(parts.train), self.token_names, pretrained)
            inputs, revision = reader.renumber(self.tokens, self.token_names), None
            width = self.pretrained.vectors.shape[1] if self.pretrained else given.embedding or LEARNED_WIDTH
        settings = replace(
            given,
            folds=self.folds if self.corpus.parts is None else None,
            group=self.corpus.columns.get("group"),
            threshold=self.threshold,
            embedding=width,
            revision=revision,
            max_tokens=self.limit,
            batch_size=given.batch_size or min(64, max(8, len(parts.train) // _UPDATES_AN_EPOCH)),
        )
        preparation = TextPreparation(settings, reader, self.corpus.categories, self.choice)
        return TextFold(settings, preparation, self.corpus, inputs, parts, self.division.blocks)

    def title(self) -> str:
        categories = counted(len(self.corpus.categories), "category", "categories")
        return f"{counted(len(self.corpus.texts), 'text')} in {categories}"

    def pooling(self) -> str:
        texts = counted(sum(map(len, self.tests)), "test text")
        where = f"its fold's share of the {texts}" if self.folds > 1 else f"the {texts}"
        return f"A fit is scored in each category on {where}, and the categories are averaged."

    def methods(self, results: Results[TextNetwork]) -> str:
        settings, encoder = (
            replace(self.settings, max_tokens=self.limit),
            self.states.encoder if self.states else None,
        )
        described = describe_methods(
            self.corpus, self.division.sentence, settings, self.rule, encoder, blend_methods(results, _BLEND)
        )
        return described + describe_hypotheses(CellPair.of(self._coded(results)))

    def subject(self, results: Results[TextNetwork]) -> Subject:
        subject, usability = Subject(leak=self.division.leak), Usability.of(self._coded(results))
        return replace(subject, use=usability.use()) if usability else subject

    def findings(self, results: Results[TextNetwork]) -> list[str]:
        coded, found = self._coded(results), list(self.division.warnings)
        if results.learned is not False and (usability := Usability.of(coded)):
            found += [*usability.sentences(), *worst_categories(coded)]
        return found

    def advice(self) -> list[str]:
        return [] if self.states else [_TRY_AN_ENCODER]

    def sections(self, results: Results[TextNetwork]) -> list[Section]:
        @torch.no_grad()
        def probabilities(texts: Sequence[str]) -> Floats:
            preparation = self.fold(self.folds - 1).preparation
            return self.rule.probabilities(preparation.new_logits(results.load(results.best), texts, []))

        return report_sections(self._coded(results), self.scales, probabilities)

    def _coded(self, results: Results[TextNetwork]) -> Coded:
        return Coded.gather(self.corpus, self.tests, results, self.rule)


def _choice(corpus: Corpus) -> Choice:
    """Say how many categories a text can have. A fixed test part has no say."""
    rows = slice(None) if corpus.parts is None else corpus.parts != PARTS.index("test")
    codes, known = corpus.codes[rows], corpus.known[rows]
    # A text with unknown codes may have more than it shows, so it counts only if it shows several.
    telling = known.all(1) | (codes.sum(1) > 1)
    return choice_of(codes[telling]) if telling.sum() > known.any(1).sum() / 2 else "any"
