"""With `resets`, each episode gives what PyTorch's layer gives for that episode alone."""

from functools import partial
from itertools import pairwise

import pytest
import torch
from layer_checks import assert_close, guarded, launches, random_state, results_and_gradients, twins
from torch.nn.utils.rnn import pack_sequence
from torch.utils._pytree import tree_map

import backthrough as bt

RESETS = torch.tensor([[1, 0, 0, 1, 1, 0], [0, 0, 1, 0, 0, 1], [0, 0, 0, 0, 0, 0]]).T.bool()


def by_episodes(layer, x, state, resets):
    """The first state belongs to the first episode forwards, unless that is reset, and to the last backwards."""
    outputs, lasts, directions = [], [], 1 + layer.bidirectional
    for b in range(x.shape[1]):
        edges, parts = sorted({0, len(x), *resets[:, b].nonzero()[:, 0].tolist()}), []
        for start, stop in pairwise(edges):
            keep = torch.tensor(
                [start == 0 and not resets[0, b], stop == len(x)][:directions] * layer.num_layers
            )
            parts.append(layer(x[start:stop, b], tree_map(lambda s: s[:, b] * keep[:, None], state)))  # noqa: B023
        outputs.append(torch.cat([output for output, _ in parts]))
        forwards = torch.tensor([True, False][:directions] * layer.num_layers)[:, None]
        lasts.append(tree_map(partial(torch.where, forwards), parts[-1][1], parts[0][1]))
    return torch.stack(outputs, 1), tree_map(lambda *each: torch.stack(each, 1), *lasts)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("LSTM", {"bidirectional": True}), ("GRU", {"num_layers": 2}), ("RNN", {"bias": False})],
)
def test_drop_in_layers_match_pytorch_on_each_episode(kind, options):
    torch.manual_seed(0)
    ours, theirs = twins(kind, 7, 7, **options)
    x, state = torch.randn(6, 3, 7), random_state(ours, 3)
    expected = results_and_gradients(
        theirs.double(), x, state, call=partial(by_episodes, theirs, resets=RESETS)
    )
    with guarded(), launches() as calls:
        assert_close(results_and_gradients(ours, x, state, call=partial(ours, resets=RESETS)), expected)
    assert calls.call_count >= 2
    assert_close(results_and_gradients(ours.double(), x, state, call=partial(ours, resets=RESETS)), expected)


def test_any_cell_takes_resets_with_lengths_and_in_every_form_of_input():
    torch.manual_seed(0)
    layer, x = bt.nn.Recurrent("gru", 7, 7, bidirectional=True, batch_first=True), torch.randn(3, 6, 7)
    state, lengths = random_state(layer, 3), [3, 5, 6]
    output, last = layer(x, state, lengths, resets=RESETS.T.float())
    with bt.reference():
        for b, length in enumerate(lengths):
            alone = layer(x[b, :length], state[:, b], resets=RESETS[:length, b])
            assert_close((output[b, :length], last[:, b]), alone)
    assert_close(output[1, 2:5, :7], layer(x[1, 2:5])[0][:, :7])
    assert_close(output[1, :2, 7:], layer(x[1, :2])[0][:, 7:])


def test_a_reset_clears_nan_too():
    x = torch.randn(6, 3, 7)
    x[1, 1] = torch.nan
    assert bt.nn.GRU(7, 7)(x, resets=RESETS)[0][:, 1, 0].isnan().tolist() == [
        False,
        True,
        False,
        False,
        False,
        False,
    ]


@pytest.mark.parametrize("layer", [bt.nn.GRU(7, 7), bt.nn.GRU(7, 7).double(), bt.nn.Recurrent("gru", 7, 7)])
def test_resets_of_another_shape_are_refused(layer):
    x = torch.randn(6, 3, 7, dtype=next(layer.parameters()).dtype)
    with pytest.raises(bt.InputError, match=r"shape \(6, 3\), one for each step, not \(3, 6\)"):
        layer(x, resets=RESETS.T)
    with pytest.raises(bt.InputError, match="PackedSequence"):
        layer(pack_sequence(list(x)), resets=RESETS)
