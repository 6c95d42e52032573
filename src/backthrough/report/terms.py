"""The report spells out each abbreviation and score where the reader first meets it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

_LOWER, _HIGHER = "lower is better", "higher is better"

# A term has its full name, and then how to read it.
TERMS: dict[str, tuple[str, str]] = {
    "MAE": ("mean absolute error", _LOWER),
    "MAE on top 5%": ("mean absolute error on the highest 5% of true values", _LOWER),
    "RMSE": ("root mean squared error", _LOWER),
    "MASE": ("mean absolute scaled error", f"1 is a naive forecast's error in training, and {_LOWER}"),
    "sMAPE": ("symmetric mean absolute percentage error", _LOWER),
    "NSE": ("Nash–Sutcliffe efficiency", f"0 is as good as the mean, 1 is perfect, and {_HIGHER}"),
    "KGE": ("Kling–Gupta efficiency", f"1 is perfect, and {_HIGHER}"),
    "bias (%)": ("the forecasts' total less the true total", "nearer 0 is better"),
    "pinball loss": ("the error of the quantiles", _LOWER),
    "R²": ("the share of the variance that is explained", f"0 is as good as the mean, and {_HIGHER}"),
    "NLL": ("negative log-likelihood", _LOWER),
    "joint NLL": ("negative log-likelihood of a frame whose events depend on each other", _LOWER),
    "cross-entropy": ("the mean negative log-probability of the right answers", _LOWER),
    "accuracy": ("the share of right decisions", _HIGHER),
    "root accuracy": ("accuracy on whole structures", _HIGHER),
    "root RMSE": ("root mean squared error on whole structures", _LOWER),
    "frame accuracy": ("events rightly drawn, as a share of those drawn or true", _HIGHER),
    "top-k accuracy": ("the share of steps whose event is among a model's k likeliest", _HIGHER),
    "macro-F1": ("mean over categories of F1", f"F1 weighs misses and false alarms alike, and {_HIGHER}"),
    "F1": ("the harmonic mean of sensitivity and precision", _HIGHER),
    "sensitivity": ("the share of given codes that a model finds", _HIGHER),
    "specificity": ("the share of cases without a code that it leaves alone", _HIGHER),
    "precision": ("the share of a model's codes that were also given", _HIGHER),
    "average precision": ("precision, averaged over all thresholds", _HIGHER),
    "kappa": ("agreement beyond chance", f"0 is none, 1 is perfect, and {_HIGHER}"),
    "AUROC": ("area under the receiver operating characteristic curve", f"0.5 is chance, and {_HIGHER}"),
    "ROC": ("receiver operating characteristic", ""),
    "ICC": ("intraclass correlation", f"1 is perfect agreement, and {_HIGHER}"),
    "DAG": ("directed acyclic graph", ""),
    "TF-IDF": ("term frequency times inverse document frequency", ""),
    "rnn": ("plain recurrent neural network", ""),
    "lstm": ("long short-term memory", ""),
    "gru": ("gated recurrent unit", ""),
    "gru-cho": ("gated recurrent unit in Cho's first form", ""),
    "mingru": ("minimal gated recurrent unit", ""),
    "lru": ("linear recurrent unit", ""),
    "slstm": ("LSTM with exponential gates and a scalar memory", ""),
    "mlstm": ("LSTM with exponential gates and a matrix memory", ""),
    "lraam": ("labelling recursive auto-associative memory", ""),
    "ets": ("exponential smoothing", ""),
    "rocket": ("a linear model on random convolutions", ""),
    "log-mel": ("the logarithm of a sound's power in bands that widen with pitch", ""),
    "transitions": ("a smoothed table of what followed the last one or two steps", ""),
    "tfidf": ("logistic regression on weighted counts of words and letters", ""),
}
_BY_LOWER_CASE = {term.lower(): term for term in TERMS}
_LONGEST_FIRST = "|".join(map(re.escape, sorted(TERMS, key=len, reverse=True)))
_ANY_TERM = re.compile(rf"(?<![\w-])({_LONGEST_FIRST})(?![\w-])", re.IGNORECASE)


def spelled(term: str) -> str:
    """Write an abbreviation out, as in "mean absolute error (MAE)". Any other word stays as it is."""
    return f"{TERMS[term][0]} ({term})" if term in TERMS and not term.islower() else term


@dataclass
class Glossary:
    """A glossary follows the reader down one page, and explains each term once."""

    met: set[str] = field(default_factory=set)

    def new_in(self, texts: Iterable[str]) -> list[tuple[str, str]]:
        """Give the terms that these texts are the first to use, each with its meaning."""
        texts = (re.sub(r"(?i)\btop-\d+ accuracy", "top-k accuracy", text) for text in texts)
        used = dict.fromkeys(match.lower() for text in texts for match in _ANY_TERM.findall(text))
        new = [_BY_LOWER_CASE[key] for key in used if key in _BY_LOWER_CASE and key not in self.met]
        self.met.update(used)
        return [(term, "; ".join(filter(None, TERMS[term]))) for term in new]
