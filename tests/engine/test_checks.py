"""Where the data breaks what the kernels assume, a scan gives the plain loop's result or error. What a step only puts
out may be any work at all."""

from functools import partial

import pytest
import torch
from interpreted import compiled, interpreted, through_the_state
from layer_checks import assert_scan_matches, guarded, launches, plain_scan
from torch import distributions, linalg, nn
from torch.nn import functional

import backthrough as bt

TABLE = torch.arange(8.0).view(4, 2)
SPOILT = TABLE.index_fill(0, torch.tensor(3), torch.inf)
X, INDEX = torch.arange(12.0).view(3, 4).sin(), torch.tensor([0, 1, 2])
SQUARES = torch.eye(3).repeat(3, 1, 1)
SINGULAR = torch.cat([SQUARES[:2], torch.tensor([[[1.0, 2, 3], [2, 4, 6], [1, 0, 1]]])])

# Each has a function, arguments that break it, and the reason. The first two rows are always harmless.
BROKEN = {
    "gather": (lambda x, i: x.gather(1, i[:, None] * 2), (X, INDEX), "out of range"),
    "negative": (lambda i: functional.embedding(1 - i, TABLE), (INDEX,), "out of range"),
    "index": (lambda i: TABLE[-3 * i], (INDEX,), "out of range"),
    "one_hot": (lambda i: functional.one_hot(i, 2), (INDEX,), "out of range"),
    "target": (partial(functional.cross_entropy, reduction="none"), (X, INDEX * 2), "out of range"),
    "product": (lambda i: (i * 9_000_001 + 1) % 7, (INDEX,), "an integer of"),
    "state": (lambda i: i % 2, (INDEX**24 + 1,), "an integer of"),
    "sum": (lambda i: (i[:, None] * 3_000_001).expand(-1, 3).sum(1), (INDEX,), "an integer of"),
    "cast": (lambda x: x.long(), (torch.tensor([1.5, -2.5, 2.0**40]),), "an integer of"),
    "zero": (lambda i: i // (i - 2), (INDEX,), "by zero"),
    "inv": (linalg.inv, (SINGULAR,), "singular"),
    "logdet": (torch.logdet, (SINGULAR,), "singular"),
    "cholesky": (linalg.cholesky, (SINGULAR,), "positive definite"),
    "tie": (lambda x: x.topk(1), (torch.tensor([[1.0, 2], [2, 1], [1, 1]]),), "a tie"),
    "scale": (lambda i: distributions.Normal(0.0, 1.5 - i).rsample(), (INDEX,), "outside its range"),
    "weights": (lambda i: (1.5 - i[:, None].expand(-1, 2)).multinomial(1), (INDEX,), "outside its range"),
    "gamma": (lambda i: (torch.rand(len(i)) / 4 + 1.5 - i).lgamma(), (INDEX,), "not positive"),
}


def outcome(run):
    torch.manual_seed(0)
    try:
        return run(), torch.rand(())
    except (RuntimeError, IndexError, ValueError) as error:
        return type(error), str(error)


@pytest.mark.parametrize("name", BROKEN)
def test_data_that_breaks_a_check_gets_pytorchs_result_or_error(name):
    function, arguments, reason = BROKEN[name]
    harmless = [each[[0, 1, 1]] for each in arguments]
    blanks = function(*harmless)

    def step(state, _):
        return (state[0], function(*state[0])), None

    step.__code__ = step.__code__.replace(co_name=name)
    with interpreted():
        with compiled():
            bt.scan(step, (harmless, blanks), 1)
        with pytest.warns(UserWarning, match=reason):
            found = outcome(lambda: bt.scan(step, (arguments, blanks), 1)[0][1])
    expected = outcome(lambda: function(*arguments))
    if isinstance(expected[0], type):
        assert found == expected
    else:
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda i: SPOILT[i], "not finite"),
        (lambda i: i + (2**24 + 1), "an integer of"),
        (lambda i: i + torch.tensor([0, 0, -(2**24) - 1]), "an integer of"),
        (lambda i: (i[:, None] * X)[INDEX.flip(0), i], "rows that are not"),
        (lambda i: i * (i * 1.0)[i > 0].sum(), "picks values by a mask"),
        (lambda i: i * len(i[i > 0]), "picks values by a mask"),
    ],
)
def test_what_a_formula_would_get_wrong_is_left_to_pytorch(function, reason):
    with interpreted(), pytest.warns(UserWarning, match=reason):
        assert torch.equal(through_the_state(function, INDEX)[0], function(INDEX))


def test_an_index_that_leaves_its_range_late_raises_and_the_next_call_runs_on_the_kernels():
    def step(place, move):
        return place + move, functional.embedding(place, TABLE)

    start, moves = torch.zeros(7, dtype=torch.long), torch.zeros(40, 7, dtype=torch.long)
    moves[30, 6] = 10**6
    with guarded():
        with pytest.warns(UserWarning, match="out of range"), pytest.raises(IndexError):
            bt.scan(step, start, moves)
        with launches() as calls:
            found = bt.scan(step, start, moves, lengths=torch.full((7,), 31))
    assert calls.call_count == 1
    assert found[0].tolist() == [0] * 6 + [10**6]


def test_a_weight_that_turns_singular_raises():
    weight = torch.eye(3)

    def step(h, x):
        return h @ weight.inverse() + x, None

    with interpreted():
        bt.scan(step, torch.ones(2, 3), torch.ones(4, 2, 3))
        weight.zero_()
        with pytest.raises(linalg.LinAlgError):
            bt.scan(step, torch.ones(2, 3), torch.ones(4, 2, 3))


class Chooser(bt.Cell):
    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, hidden_size)
        self.read, self.codes = nn.Linear(input_size + hidden_size, 5), nn.Embedding(5, hidden_size)

    def forward(self, x, h):
        scores = self.read(torch.cat([x, h], 1))
        return h / 2 + self.codes(scores.argmax(1)) * scores.softmax(1).amax(1, keepdim=True)


@pytest.mark.slow
def test_a_cell_may_choose_too():
    layer, x = bt.nn.Recurrent(Chooser, 3, 4), torch.randn(9, 6, 3)
    with compiled(), launches() as calls:
        found = layer(x)
    with bt.reference():
        torch.testing.assert_close(found, layer(x))
    assert calls.call_count == 1


class Scored(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.out = nn.RNNCell(3, 4), nn.Linear(4, 5)

    def forward(self, h, given):
        h = self.cell(given[0], h)
        loss = functional.cross_entropy(self.out(h), given[1]) * self.out.bias.exp().sum()
        return h, (loss, h, (h > -0.9).all(), h.sort(1).values)


def test_outputs_may_mix_the_batch_and_use_any_operator():
    torch.manual_seed(0)
    with compiled():
        assert_scan_matches(Scored(), torch.randn(30, 4), (torch.randn(6, 30, 3), torch.randint(5, (6, 30))))


def test_with_lengths_such_outputs_are_left_to_the_plain_loop():
    def step(h, x):
        return h + x, (h + x).sort(1).values

    with pytest.warns(UserWarning, match="calls sort"):
        found = bt.scan(step, X, X[None], lengths=[1, 1, 1])
    torch.testing.assert_close(found, plain_scan(step, X, X[None]))


def test_a_large_integer_that_is_written_into_an_input_keeps_its_digits():
    def step(count, given):
        x, number = given[0], given[1].clone()
        number[x > 0] = 2**24 + 1
        return count, number

    example = step, INDEX, (X.T, INDEX.expand(4, 3))
    with interpreted(), pytest.warns(UserWarning, match="an integer of"):
        torch.testing.assert_close(bt.scan(*example), plain_scan(*example))


def test_a_result_with_a_gradient_of_zero_raises_no_false_alarm_in_the_trial():
    """PyTorch gives the sign a place in autograd's graph, and the kernels do not."""
    matrices = torch.tensor([[[1.0, 2], [3, 1]]], requires_grad=True).repeat(3, 1, 1)
    with compiled():
        torch.testing.assert_close(through_the_state(torch.slogdet, matrices), list(matrices.slogdet()))
