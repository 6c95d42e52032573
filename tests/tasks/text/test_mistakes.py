import numpy as np
import pytest

from backthrough.tasks.text.mistakes import omissions
from backthrough.tasks.text.tokens import word_spans
from backthrough.tasks.text.vocabulary import Vocabulary

WORDS = ["the", "a", "day", "well-known", "work,", "山", "\u200b"]


@pytest.mark.parametrize(("words", "limit"), [(5, 400), (3000, 400), (3000, 20), (420, 400)])
@pytest.mark.parametrize("chances", [None, [0.1, 0, 0, 0, 0, 0, 0.9]])
def test_omissions_are_those_of_the_whole_text_from_its_opening_alone(words, limit, chances):
    text = " ".join(np.random.default_rng(0).choice(WORDS, words, p=chances))
    encode = Vocabulary(["", "the", "a", "day", "well", "-", "work", "山"], 8).encode
    whole = encode([text, *(text[:start] + text[end:] for start, end in word_spans(text, 200))])
    found, rows = omissions(text, encode, limit), np.arange(len(whole))
    np.testing.assert_equal(found.padded(rows, limit), whole.padded(rows, limit))
    assert chances or words < 3000 or len(found.ids) < len(whole.ids) / 5
