import numpy as np
import pytest
import torch
from torch import nn

from backthrough.settings.text import TextSettings
from backthrough.tasks.shared.words.splitting import split
from backthrough.tasks.text.mistakes import explain_mistakes, shown_words
from backthrough.tasks.text.network import TokenNetwork, network_logits
from backthrough.tasks.text.tokens import Tokens, count_words, word_spans


@pytest.mark.parametrize(
    ("text", "tokens", "words"),
    [
        ("Die Straße, so GROSS!", ["die", "strasse", ",", "so", "gross", "!"], 4),
        ("u\u0308bt don’t well-known", ["übt", "don't", "well", "-", "known"], 3),
        ("Он рад 👍🏽", ["он", "рад", "👍🏽"], 2),
        ("वह खुश है", ["वह", "खुश", "है"], 3),
        ("他很高兴ok", ["他", "很", "高", "兴", "ok"], 5),
        (" \n", [], 0),
    ],
)
def test_words_in_any_script(text, tokens, words):
    assert (list(split([text], None)), count_words(text)) == ([tokens], words)


@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("pooling", ["max", "mean", "last"])
def test_a_padded_batch_equals_torchs_layer_on_each_text_alone(pooling, bidirectional):
    torch.manual_seed(0)
    settings = TextSettings(text="text", pooling=pooling, bidirectional=bidirectional)
    model = TokenNetwork("gru", 8, learned=9, width=8, categories=3, vectors=None, settings=settings).eval()
    layer = nn.GRU(8, 8, bidirectional=bidirectional)
    layer.load_state_dict(
        {
            f"{kind}_{part}_l0{suffix}": getattr(linear, kind)
            for cell, suffix in zip(model.recurrent.cells, ["", "_reverse"], strict=False)
            for part, linear in (("ih", cell.from_x), ("hh", cell.from_h))
            for kind in ("weight", "bias")
        }
    )

    def alone(ids):
        if not len(ids):
            return model.head.bias
        output, last = layer(model.embedding(ids))
        return model.head(
            {"max": output.amax(0).relu(), "mean": output.mean(0), "last": last.flatten()}[pooling]
        )

    tokens, _ = Tokens.number(map(list, ["abc", "", "h", "cdefgabcdefg", "gfe"]))
    with torch.no_grad():
        expected = [alone(ids[:7]) for ids in torch.from_numpy(tokens.ids).split(tokens.lengths.tolist())]
        np.testing.assert_allclose(network_logits(model, tokens, 7), torch.stack(expected), atol=1e-6)
        np.testing.assert_allclose(network_logits(model, tokens.take(np.array([1])), 7)[0], expected[1])


def test_the_surest_errors_come_with_the_words_that_caused_them():
    texts = ["so good, good", "fine", "not bad", "good", ""]
    truth = np.array([[0], [0], [1], [0], [1]], bool)

    def read(some):
        return np.array([[2 * text.count("good") - 3 * text.count("bad") - 1] for text in some], np.float32)

    def omit_words(row):
        text = texts[row]
        return read([text, *(text[:start] + text[end:] for start, end in word_spans(text, 200))])

    found = explain_mistakes(texts, truth, read(texts) > 0, read(texts), omit_words)
    assert found["mistakes"][:, 0].tolist() == [0, 3, 2]
    assert found["influence"][:, :3].tolist() == [[0, 2, 2], [2, 0, 0], [0, -3, 0]]
    assert shown_words(texts[0]) == ["so", "good,", "good"]
