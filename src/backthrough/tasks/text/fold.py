"""Training and scoring on one split of the texts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy

from backthrough.flow import Probe
from backthrough.settings.text import TextSettings
from backthrough.tasks import Arrays, Fit, Outcome, SavedModel
from backthrough.tasks.shared import batches
from backthrough.tasks.shared.arrays import Indices, Logits
from backthrough.tasks.shared.blending import blended, fit_blend
from backthrough.tasks.shared.classification import base_logits
from backthrough.tasks.shared.layers import SequenceFold
from backthrough.tasks.shared.optimisers import FROM_SCRATCH, PRETRAINED, with_embeddings
from backthrough.tasks.shared.splits import Split
from backthrough.tasks.text.baselines import MAJORITY, fit_tfidf
from backthrough.tasks.text.corpus import Corpus
from backthrough.tasks.text.mistakes import explain_mistakes, omissions
from backthrough.tasks.text.network import Network, as_inputs, network_logits
from backthrough.tasks.text.preparation import TextPreparation
from backthrough.tasks.text.tokens import Tokens

_PROBE_CASES = 24
_ABLATION_CASES = 256


@dataclass
class TextFold(SequenceFold[TextSettings, Network, Indices]):
    settings: TextSettings
    preparation: TextPreparation
    corpus: Corpus
    tokens: Tokens  # of every text, in this fold's vocabulary
    split: Split

    def __post_init__(self) -> None:
        self.lengths = np.minimum(self.tokens.lengths, self.settings.max_tokens)
        self.steps = max(1, int(np.median(self.lengths[self.split.train])))

    def start(self, model: Network) -> None:
        model.head.bias.detach().copy_(torch.from_numpy(base_logits(self.corpus.codes[self.split.train])))

    def optimizers(self, model: Network) -> list[torch.optim.Optimizer]:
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

    def losses(self, model: Network, batch: Indices) -> Iterator[Tensor]:
        logits = model(*as_inputs(model, *self.tokens.padded(batch, self.settings.max_tokens)))
        yield cross_entropy(logits, self._targets(batch).to(logits.device))

    def validation_loss(self, model: Network) -> float:
        rows = self.split.validation
        logits = network_logits(model, self.tokens.take(rows), self.settings.max_tokens)
        return cross_entropy(torch.from_numpy(logits), self._targets(rows)).item()

    def fit_baseline(self, name: str) -> Arrays:
        (train, validation, _), codes = self.split, self.corpus.codes
        if name == MAJORITY:
            return {"bias": base_logits(codes[train])}
        return fit_tfidf(self._texts(train), codes[train], self._texts(validation), codes[validation])

    def validate(self, model: SavedModel[Network]) -> Outcome:
        truth, held = self.corpus.codes[self.split.validation], self._logits(model, self.split.validation)
        outcome = self.preparation.rule.validate(truth, held, model.fitted, tuned=model.name != MAJORITY)
        return (
            replace(outcome, arrays={"validation": held}) if model.network else outcome
        )  # The blend needs them.

    def score_test(self, model: SavedModel[Network], validated: Outcome) -> Outcome:
        test, network, limit = self.split.test, model.network, self.settings.max_tokens
        outcome = self._tested(self._logits(model, test), validated)
        if network is None or not len(test):
            return outcome

        def omit_words(text: str) -> Logits:
            return network_logits(network, omissions(text, self.preparation.vocabulary.encode, limit), limit)

        # Only the last fold's networks are kept, so this cannot wait for the report.
        decisions, logits = outcome.arrays["decisions"], outcome.arrays["logits"]
        mistakes = explain_mistakes(self._texts(test), self.corpus.codes[test], decisions, logits, omit_words)
        return replace(outcome, arrays=outcome.arrays | mistakes)

    def blend(self, members: Sequence[Fit]) -> Outcome:
        arrays = [fit.outcome.arrays for fit in members if fit.outcome]
        truth, held = self.corpus.codes[self.split.validation], [each["validation"] for each in arrays]
        weights = fit_blend(truth, held)
        validated = self.preparation.rule.validate(truth, blended(weights, held), {"blend": weights})
        return self._tested(blended(weights, [each["logits"] for each in arrays]), validated)

    def probe(self) -> Probe | None:
        rows = self.split.validation[self.lengths[self.split.validation] > 1]
        if not len(rows):
            return None
        rows = rows[:: -(-len(rows) // _ABLATION_CASES)]
        few, limit = rows[:: -(-len(rows) // _PROBE_CASES)], self.settings.max_tokens

        def ablate(model: Network, last: int) -> Tensor:
            logits = model(*as_inputs(model, *self.tokens.padded(rows, limit, last=last))).cpu()
            return cross_entropy(logits, self._targets(rows), reduction="none").mean(1)

        return Probe(
            inputs=tuple(map(torch.from_numpy, self.tokens.padded(few, limit))),
            loss=lambda logits: cross_entropy(logits, self._targets(few).to(logits)),
            ablate=ablate,
            error_name="cross-entropy",
            unit="tokens",
        )

    def _tested(self, logits: Logits, validated: Outcome) -> Outcome:
        corpus, test = self.corpus, self.split.test
        return self.preparation.rule.score_test(corpus.codes[test], logits, corpus.groups[test], validated)

    def _logits(self, model: SavedModel[Network], rows: Indices) -> Logits:
        return self.preparation.logits(model, self._texts(rows), self.tokens.take(rows))

    def _targets(self, rows: Indices) -> Tensor:
        return torch.from_numpy(self.corpus.codes[rows].astype(np.float32))

    def _texts(self, rows: Indices) -> list[str]:
        return [self.corpus.texts[row] for row in rows]
