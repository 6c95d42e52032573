"""Training and scoring on one split of the texts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy

from backthrough.flow import Probe
from backthrough.settings.text import TextSettings
from backthrough.stats import score_totals
from backthrough.tasks import Arrays, Fit, Fold, Outcome
from backthrough.tasks.text import batches
from backthrough.tasks.text.baselines import MAJORITY, base_logits, baseline_logits, fit_tfidf
from backthrough.tasks.text.blend import blended, fit_blend
from backthrough.tasks.text.corpus import Corpus
from backthrough.tasks.text.metrics import Codes, Logits, macro_f1, outcomes, summary
from backthrough.tasks.text.mistakes import explain_mistakes, omissions
from backthrough.tasks.text.network import Network, as_inputs, network_logits
from backthrough.tasks.text.preparation import Codebook
from backthrough.tasks.text.splits import Split
from backthrough.tasks.text.tokens import Indices, Tokens
from backthrough.training.sparse import RowAdagrad

# The embeddings' rates, as multiples of the learning rate. Pretrained vectors need only a nudge.
_FROM_SCRATCH, _PRETRAINED = 40, 5
_UPDATES_AN_EPOCH = 150
_PROBE_CASES = 24
_ABLATION_CASES = 256


@dataclass
class TextFold(Fold):
    settings: TextSettings
    preparation: Codebook
    corpus: Corpus
    tokens: Tokens  # of every text, in this fold's vocabulary
    split: Split
    kept: bool  # whether `predict` will use this fold's models

    def __post_init__(self) -> None:
        self.lengths = np.minimum(self.tokens.lengths, self.settings.max_tokens)
        self.steps = max(1, int(np.median(self.lengths[self.split.train])))
        self.batch_size = self.settings.batch_size or min(
            64, max(8, len(self.split.train) // _UPDATES_AN_EPOCH)
        )

    def new_model(self, cell: Any, hidden: int) -> Network:
        model = self.preparation.build(cell, hidden)
        with torch.no_grad():
            model.head.bias.copy_(torch.from_numpy(base_logits(self.corpus.codes[self.split.train])))
        return model

    def optimizers(self, model: Network) -> list[torch.optim.Optimizer]:
        rate, decay = self.settings.learning_rate, self.settings.weight_decay
        dense = [w for w in model.parameters() if w.requires_grad and w is not model.embedding.weight]
        boost = _FROM_SCRATCH if model.vectors is None else _PRETRAINED
        return [
            torch.optim.AdamW(dense, lr=rate, weight_decay=decay, fused=True),
            RowAdagrad([model.embedding.weight], lr=boost * rate),
        ]

    def batches(self, rng: np.random.Generator) -> Sequence[Indices]:
        rows, size = self.split.train, self.batch_size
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
        return cross_entropy(torch.from_numpy(self._logits(model, rows)), self._targets(rows)).item()

    def evaluate(self, model: Network) -> Outcome:
        _, validation, test = self.split
        held = self._logits(model, validation)
        outcome = self._score(held, self._logits(model, test))
        arrays: Arrays = outcome.arrays | {"validation": held}
        if len(test):  # only the last fold's networks are kept, so this cannot wait for the report
            limit, encode = self.settings.max_tokens, self.preparation.vocabulary.encode

            def omit_words(text: str) -> Logits:
                return network_logits(model, omissions(text, encode, limit), limit)

            decisions, logits = arrays["decisions"], arrays["logits"]
            arrays |= explain_mistakes(
                self._texts(test), self.corpus.codes[test], decisions, logits, omit_words
            )
        return replace(outcome, arrays=arrays)

    def baseline(self, name: str) -> Outcome:
        train, validation, test = self.split
        codes = self.corpus.codes
        fitted: Arrays = {"bias": base_logits(codes[train])}
        if name != MAJORITY:
            fitted = fit_tfidf(self._texts(train), codes[train], self._texts(validation), codes[validation])
        held, tested = (baseline_logits(fitted, self._texts(rows)) for rows in (validation, test))
        outcome = self._score(held, tested, tuned=name != MAJORITY)
        return replace(outcome, fitted=outcome.fitted | fitted) if self.kept else outcome

    def blend(self, members: Sequence[Fit]) -> Outcome:
        arrays = [fit.outcome.arrays for fit in members if fit.outcome]
        truth, held = self.corpus.codes[self.split.validation], [each["validation"] for each in arrays]
        weights = fit_blend(truth, held)
        outcome = self._score(blended(weights, held), blended(weights, [each["logits"] for each in arrays]))
        return replace(outcome, fitted=outcome.fitted | {"blend": weights})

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

    def _score(self, held: Logits, tested: Logits, *, tuned: bool = True) -> Outcome:
        """Set the thresholds on the validation texts' logits, and score both parts."""
        rule, (_, validation, test) = self.preparation.rule, self.split
        truth = self.corpus.codes[validation]
        thresholds = rule.thresholds(truth, held) if tuned else np.zeros(truth.shape[1])
        outcome = Outcome(
            validation=self._summary(truth, rule.decide(held, thresholds), held),
            arrays={"logits": tested},
            fitted={"thresholds": thresholds},
        )
        if not len(test):
            return outcome
        truth, decisions = self.corpus.codes[test], rule.decide(tested, thresholds)
        return replace(
            outcome,
            test=self._summary(truth, decisions, tested),
            score=score_totals(outcomes(truth, decisions), macro_f1, self.corpus.groups[test]),
            arrays={"logits": tested, "decisions": decisions},
        )

    def _summary(self, truth: Codes, decisions: Codes, logits: Logits) -> dict[str, float]:
        scores = summary(truth, decisions, self.preparation.rule.probabilities(logits))
        if self.preparation.rule.choice == "one":  # the share of texts in the right class
            scores["accuracy"] = float((truth == decisions).all(1).mean())
        return scores

    def _logits(self, model: Network, rows: Indices) -> Logits:
        return network_logits(model, self.tokens.take(rows), self.settings.max_tokens)

    def _targets(self, rows: Indices) -> Tensor:
        return torch.from_numpy(self.corpus.codes[rows].astype(np.float32))

    def _texts(self, rows: Indices) -> list[str]:
        return [self.corpus.texts[row] for row in rows]
