"""A model's most confident errors, and the words that led it there."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pandas as pd

from backthrough.tasks import Arrays
from backthrough.tasks.shared.arrays import Codes, Indices, Logits
from backthrough.tasks.text.tokens import Tokens, word_spans

SHOWN = 4  # of false alarms, and as many misses
_WORDS = 200
_AT_ONCE = 16
_MARGIN = 8  # The last few tokens before a cut may differ from those of the whole text.


def explain_mistakes(
    texts: Sequence[str],
    truth: Codes,
    decisions: Codes,
    logits: Logits,
    omit_words: Callable[[int], Logits],
) -> Arrays:
    """The errors' texts and categories, and for each word how far the logit falls when it is left out.

    `omit_words` gives the logits of the `omissions` of the text in a row.
    """
    written = np.array([bool(word_spans(text, 1)) for text in texts])
    rows, categories = np.nonzero((truth != decisions) & written[:, None])
    errors = pd.DataFrame({"row": rows, "category": categories})
    chosen = surest(errors.assign(missed=truth[rows, categories], logit=logits[rows, categories]))
    influence = np.zeros((len(chosen), _WORDS), np.float32)
    for words, row, category in zip(influence, chosen["row"], chosen["category"], strict=True):
        scores = omit_words(row)
        words[: len(scores) - 1] = scores[0, category] - scores[1:, category]
    return {"mistakes": chosen[["row", "category"]].to_numpy(np.int64), "influence": influence}


def omissions(text: str, encode: Callable[[Sequence[str]], Tokens], limit: int) -> Tokens:
    """Tokenise the text, and then the text without each of its first words in turn.

    A model reads only `limit` tokens, so all but a margin beyond those is cut off beforehand.
    """
    spans, words = word_spans(text, _WORDS), max(limit, _WORDS) + 2 * _MARGIN
    while True:
        ends = word_spans(text, words)
        opening = text if len(ends) < words else text[: ends[-1][1]]
        tokens = encode([opening, *(opening[:start] + opening[end:] for start, end in spans)])
        if opening == text or tokens.lengths.min() >= limit + _MARGIN:
            return tokens
        words *= 2


def state_omissions(text: str, states: np.ndarray, tokens: Indices) -> Iterator[tuple[np.ndarray, Indices]]:
    """Give batches of a text's states, and then of those without each word's. `tokens` says where each lies.

    Encoding every omission anew could cost more than the corpus did. So a word's trace in its neighbours stays.
    """
    spans = [(0, 0), *word_spans(text.strip(), _WORDS)]
    for first in range(0, len(spans), _AT_ONCE):
        kept = [
            (tokens[:, 1] <= start) | (tokens[:, 0] >= end) for start, end in spans[first : first + _AT_ONCE]
        ]
        batch = np.zeros((len(kept), *states.shape), states.dtype)
        for row, keep in zip(batch, kept, strict=True):
            row[: keep.sum()] = states[keep]
        yield batch, np.sum(kept, axis=1)


def surest(errors: pd.DataFrame) -> pd.DataFrame:
    """The false alarms with the highest logits, then the misses with the lowest: one a category if possible."""
    doubt = errors["logit"].where(errors["missed"], -errors["logit"])
    ranked = errors.assign(doubt=doubt).sort_values("doubt").drop_duplicates("row")
    ranked["turn"] = ranked.groupby(["missed", "category"]).cumcount()
    return ranked.sort_values(["missed", "turn", "doubt"]).groupby("missed").head(SHOWN)


def shown_words(text: str) -> list[str]:
    """The words whose influence was measured, and an ellipsis for any more."""
    words = [text[start:end] for start, end in word_spans(text, _WORDS + 1)]
    return words if len(words) <= _WORDS else [*words[:_WORDS], "…"]
