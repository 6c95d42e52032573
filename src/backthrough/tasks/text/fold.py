"""A fold trains and scores models on one split of the texts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy

from backthrough.flow import Probe
from backthrough.settings.text import TextSettings
from backthrough.tasks import Arrays, Outcome, SavedModel
from backthrough.tasks.shared import batches
from backthrough.tasks.shared.arrays import Indices, Logits
from backthrough.tasks.shared.classification import macro, macro_f1, outcomes
from backthrough.tasks.shared.layers import SequenceFold
from backthrough.tasks.shared.optimisers import FROM_SCRATCH, PRETRAINED, at_paces, with_embeddings
from backthrough.tasks.shared.splits import Split
from backthrough.tasks.shared.target_fold import Part, TargetFold
from backthrough.tasks.shared.targets import Categories, Truth
from backthrough.tasks.text.agreement import icc_of_totals
from backthrough.tasks.text.baselines import LINEAR, MAJORITY, Texts, features_of
from backthrough.tasks.text.corpus import Corpus
from backthrough.tasks.text.encoder import States
from backthrough.tasks.text.linear import base_rates, linear_logits, regress
from backthrough.tasks.text.mistakes import explain_mistakes, omissions, state_omissions
from backthrough.tasks.text.network import PACES, Inputs, TextNetwork, TokenNetwork, as_inputs, network_logits
from backthrough.tasks.text.preparation import TextPreparation
from backthrough.tasks.text.vocabulary import Vocabulary
from backthrough.training.optimisers import Optimiser

_PROBE_CASES = 24
_CURVE = 1 / 8, 1 / 4, 1 / 2  # These are shares of the training texts.


@dataclass
class TextFold(
    SequenceFold[TextSettings, TextNetwork, Indices], TargetFold[TextSettings, TextNetwork, Indices]
):
    settings: TextSettings
    preparation: TextPreparation
    corpus: Corpus
    inputs: Inputs  # These are of every text, as this fold's networks read them.
    split: Split
    blocks: Indices  # Texts of one block are alike: they share a group or their words.

    def __post_init__(self) -> None:
        self.lengths = np.minimum(self.inputs.lengths, self.settings.token_limit)
        self.steps = max(1, int(np.median(self.lengths[self.split.train])))
        self.train, self.validation = self._part(self.split.train), self._part(self.split.validation)

    def start(self, model: TextNetwork) -> None:
        model.head.bias.detach().copy_(torch.from_numpy(base_rates(self.corpus.targets[self.split.train])))

    def optimisers(self, model: TextNetwork) -> list[Optimiser]:
        if not isinstance(model, TokenNetwork):
            return at_paces(model, PACES, self.settings)
        if self.settings.freeze_vectors:
            return super().optimisers(model)
        boost = FROM_SCRATCH if model.vectors is None else PRETRAINED
        return with_embeddings(model, model.embedding, self.settings, boost)

    def batches(self, rng: np.random.Generator) -> Sequence[Indices]:
        rows, size = self.split.train, self.settings.batch_size
        assert size is not None
        match self.settings.batches:
            case "length":
                chosen = batches.bucketed(self.lengths[rows], size, rng)
            case "group":
                chosen = batches.whole_groups(self.lengths[rows], self.corpus.groups[rows], size, rng)
            case "random":
                chosen = batches.shuffled(len(rows), size, rng)
        return [rows[each] for each in chosen]

    def losses(self, model: TextNetwork, batch: Indices) -> Iterator[Tensor]:
        logits = model(*as_inputs(model, *self.inputs.padded(batch, self.settings.token_limit)))
        yield self._errors(logits, batch).mean()

    def validation_loss(self, model: TextNetwork) -> float:
        rows = self.split.validation
        logits = network_logits(model, self.inputs.take(rows), self.settings.token_limit)
        return self._errors(torch.from_numpy(logits), rows).mean().item()

    @property
    def target(self) -> Categories:
        return Categories(self.preparation.rule)

    def truth(self, part: Part) -> Truth:
        corpus = self.corpus
        return Truth(corpus.codes, self.blocks, corpus.known, corpus.targets).take(getattr(self.split, part))

    def answers(self, model: SavedModel[TextNetwork], part: Part) -> Logits:
        return self.preparation.logits(model, *self._part(getattr(self.split, part))[:2])

    def calibrate(self, model: SavedModel[TextNetwork], answers: Logits) -> Arrays:
        thresholds = super().calibrate(model, answers)
        return (
            {name: np.zeros_like(each) for name, each in thresholds.items()}
            if model.name == MAJORITY
            else thresholds
        )

    def validated(self, answers: Logits, fitted: Arrays) -> Outcome:
        """Also see whether the totals of the codes or of the probabilities agree better with the given ones."""
        truth, rule, groups = (
            self.truth("validation"),
            self.preparation.rule,
            self.corpus.groups[self.split.validation],
        )
        assert truth.known is not None
        counts = rule.decide(answers, fitted["thresholds"]), rule.probabilities(answers)
        agreement = [macro(icc_of_totals(truth.values, each, truth.known, groups)) for each in counts]
        outcome = super().validated(answers, fitted)
        return replace(outcome, arrays=outcome.arrays | {"agreement": np.array(agreement)})

    def score_test(self, model: SavedModel[TextNetwork], validated: Outcome) -> Outcome:
        test, corpus, outcome = self.split.test, self.corpus, super().score_test(model, validated)
        if model.name in LINEAR:
            return replace(outcome, arrays=outcome.arrays | {"curve": self._curve(model.fitted, outcome)})
        if model.network is None:
            return outcome
        # Only the last fold's networks are kept, so this cannot wait for the report.
        decisions, logits = outcome.arrays["decisions"], outcome.arrays["test"]
        truth = np.where(corpus.known[test], corpus.codes[test], decisions)
        omit_words = partial(self._omit_words, model.network)
        mistakes = explain_mistakes(self._texts(test), truth, decisions, logits, omit_words)
        return replace(outcome, arrays=outcome.arrays | mistakes)

    def probe(self) -> Probe | None:
        rows = self.split.validation[self.lengths[self.split.validation] > 1]
        if not len(rows):
            return None
        few, limit = rows[:: -(-len(rows) // _PROBE_CASES)], self.settings.token_limit
        return Probe(
            inputs=tuple(map(torch.from_numpy, self.inputs.padded(few, limit))),
            loss=lambda logits: self._errors(logits, few).mean(),
            unit="tokens",
        )

    def _errors(self, logits: Tensor, rows: Indices) -> Tensor:
        """Compute the cross-entropy of each text and category, which is 0 where the code is unknown."""
        targets = torch.from_numpy(self.corpus.targets[rows].astype(np.float32)).to(logits)
        return cross_entropy(logits, targets.nan_to_num(), targets.isfinite().to(logits), reduction="none")

    def _curve(self, fitted: Arrays, whole: Outcome) -> np.ndarray:
        """Fit a linear model again on fewer groups, and give each count of texts with its test macro-F1."""
        (train, held, test), corpus, rule = self.split, self.corpus, self.preparation.rule
        features, unseen, tested = (features_of(fitted, self._part(rows)) for rows in self.split)
        lots = np.random.default_rng(0).permutation(self.blocks.max() + 1)[self.blocks[train]]
        points = []
        for share in _CURVE:
            some = np.sort(np.argsort(lots, kind="stable")[: max(1, round(share * len(train)))])
            model = regress(features[some], corpus.targets[train[some]], float(fitted["strength"][0]))
            thresholds = rule.thresholds(corpus.codes[held], linear_logits(model, unseen), corpus.known[held])
            counts = outcomes(
                corpus.codes[test], rule.decide(linear_logits(model, tested), thresholds), corpus.known[test]
            )
            points.append((len(some), macro_f1(counts.sum(0))))
        return np.array([*points, (len(train), whole.test["macro_f1"])])

    def _omit_words(self, network: TextNetwork, row: int) -> Logits:
        """Compute the logits of a test text, and then of that text without each of its first words."""
        row, limit, reader = int(self.split.test[row]), self.settings.token_limit, self.preparation.reader
        text = self.corpus.texts[row]
        if isinstance(reader, Vocabulary):
            return network_logits(network, omissions(text, reader.encode, limit), limit)
        assert isinstance(self.inputs, States)
        states, _ = self.inputs.padded(np.array([row]), limit)
        variants = state_omissions(text, states[0], self.inputs.transformer().spans(text, limit))
        return np.concatenate([network(*as_inputs(network, *each)).cpu().numpy() for each in variants])

    def _part(self, rows: Indices) -> Texts:
        return Texts(self._texts(rows), self.inputs.take(rows), self.corpus.targets[rows])

    def _texts(self, rows: Indices) -> list[str]:
        return [self.corpus.texts[row] for row in rows]
