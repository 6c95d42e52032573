"""The report explains each model, score and word of the trade where the reader first meets it."""

import re
from collections.abc import Iterable, Mapping

from backthrough.stats.wording import MEANINGS

_LOWER, _HIGHER = "lower is better", "higher is better"

# A term has its full name, and then how to read it.
TERMS: dict[str, tuple[str, str]] = {
    "MAE": ("mean absolute error", f"it is in the data's own units, and {_LOWER}"),
    "MAE on top 5%": ("mean absolute error on the highest 5% of true values", _LOWER),
    "RMSE": ("root mean squared error", f"it is in the data's own units, and {_LOWER}"),
    "MASE": ("mean absolute scaled error", f"1 is a naive forecast's error in training, and {_LOWER}"),
    "RMSSE": ("root mean squared scaled error", f"1 is a naive forecast's error in training, and {_LOWER}"),
    "sMAPE": ("symmetric mean absolute percentage error", _LOWER),
    "NSE": ("Nash–Sutcliffe efficiency", f"0 is as good as the mean, 1 is perfect, and {_HIGHER}"),
    "KGE": ("Kling–Gupta efficiency", f"1 is perfect, and {_HIGHER}"),
    "bias (%)": ("the forecasts' total less the true total", "nearer 0 is better"),
    "pinball loss": ("the error of the quantiles", _LOWER),
    "R²": ("the share of the variance that is explained", f"0 is as good as the mean, and {_HIGHER}"),
    "NLL": ("negative log-likelihood", f"it is a model's surprise at what happened, and {_LOWER}"),
    "joint NLL": ("negative log-likelihood of a frame whose events depend on each other", _LOWER),
    "cross-entropy": ("a model's average surprise at the right answers", _LOWER),
    "accuracy": ("the share of right decisions", _HIGHER),
    "root accuracy": ("accuracy on whole structures", _HIGHER),
    "root RMSE": ("root mean squared error on whole structures", _LOWER),
    "frame accuracy": ("events rightly drawn, as a share of those drawn or true", _HIGHER),
    "top-k accuracy": ("the share of steps whose event is among a model's k likeliest", _HIGHER),
    "macro-F1": ("mean over categories of F1", _HIGHER),
    "F1": (
        "a score that misses and false alarms lower alike",
        "1 is perfect, and at 0.5 there are two of them for each hit",
    ),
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
    "log-mel": ("the logarithm of a sound's power in bands that widen with pitch", ""),
    "nats": ("the unit of surprise", "0 is certainty, and 0.69 is that of a coin's toss"),
    "recurrent network": ("a model that reads one step at a time, and carries a memory along", ""),
    "cell": ("a kind of recurrent network, named after the rule by which it updates its memory", ""),
    "baseline": ("a simpler rival of the recurrent networks", ""),
    "epoch": ("one round of training, which is about one pass through the training data", ""),
    "gradient": (
        "how much a small change at an earlier step moves the error",
        "training can teach only what it reaches",
    ),
    "seed": ("the number that sets a fit's random start", "each seed gives a slightly different model"),
    "fold": ("one of several divisions of the data, each with other test cases", ""),
    "fit": ("one training of one model", ""),
    "window": ("the stretch of the past that a model reads for one answer", ""),
    "token": ("a word, or a piece of one", ""),
    "dropout": ("hiding a random share of a network's values in training, against learning by heart", ""),
    "scrambled": ("replaced by another case's values, to see whether a model misses them", ""),
    "95% interval": ("a range that holds the true value 19 times out of 20", ""),
    "p-value": ("how often luck alone would give so large a difference", ""),
    "weights": ("the numbers that training adjusts", ""),
    "converged": ("training had levelled off", ""),
    "diverged": ("training broke down, as its numbers grew without bound", ""),
    "overfits": ("learns its training data by heart, and so gets worse on other data", ""),
    "stopping loss": ("the error on some or all validation cases, which only picks one fit's best epoch", ""),
    "validation": ("data kept out of training, on which the models are chosen", ""),
    "test": ("a check on data that had no say in training or in the choice of a model", ""),
    "encoder": ("a language model that others have trained on a great deal of text", ""),
    "threshold": ("the probability above which a model gives a code", ""),
    "rnn": ("the plain recurrent network, with no gates to guard its memory", ""),
    "lstm": ("long short-term memory, a recurrent network with three gates to guard its memory", ""),
    "gru": ("gated recurrent unit, a recurrent network with two gates to guard its memory", ""),
    "gru-cho": ("gated recurrent unit in Cho's first form", ""),
    "peephole": ("an LSTM whose gates also see its memory", ""),
    "child-sum": ("an LSTM for trees that adds up a node's children, in any order", ""),
    "mingru": ("minimal gated recurrent unit", ""),
    "lru": ("linear recurrent unit", ""),
    "slstm": ("LSTM with exponential gates and a scalar memory", ""),
    "mlstm": ("LSTM with exponential gates and a matrix memory", ""),
    "mamba": ("a linear recurrent network whose input decides how fast it forgets", ""),
    "deltanet": ("a recurrent network that corrects a matrix of stored pairs at each step", ""),
    "lraam": ("labelling recursive auto-associative memory", ""),
}


def spelled(term: str) -> str:
    """Write an abbreviation out, as in "mean absolute error (MAE)". Any other word stays as it is."""
    return f"{TERMS[term][0]} ({term})" if term in TERMS and not term.islower() else term


class Glossary:
    """A glossary follows the reader down one page, and explains each term once."""

    def __init__(self, models: Iterable[str], special: Mapping[str, str]) -> None:
        """A name such as `mean` is a term only if it is one of the run's `models`."""
        meanings = {term: "; ".join(filter(None, parts)) for term, parts in TERMS.items()}
        meanings |= {name: special.get(name, MEANINGS[name]) for name in models if name in MEANINGS}
        self.unmet = {term.lower(): (term, meaning) for term, meaning in meanings.items()}
        longest_first = "|".join(map(re.escape, sorted(meanings, key=len, reverse=True)))
        self.pattern = re.compile(rf"(?<![\w-])({longest_first})s?(?![\w-])", re.IGNORECASE)

    def new_in(self, texts: Iterable[str]) -> list[tuple[str, str]]:
        """Give the terms that these texts are the first to use, and those that explain them, each with its meaning."""
        text = re.sub(r"(?i)\btop-\d+ accuracy", "top-k accuracy", "\n".join(texts))
        new = [self.unmet.pop(key, None) for key in map(str.lower, self.pattern.findall(text))]
        found = [(term, meaning) for term, meaning in filter(None, new) if f"{term} ({meaning})" not in text]
        return [*found, *self.new_in(meaning for _, meaning in found)] if found else []
