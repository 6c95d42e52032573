"""A call of a few steps skips the kernels, and gives what PyTorch's layer gives."""

from unittest.mock import patch

import pytest
import torch
from layer_checks import assert_close, random_state, results_and_gradients, twins

import backthrough as bt
from backthrough.engine.cpu.launch import Call


@pytest.fixture(autouse=True)
def no_kernels():
    with patch.object(Call, "run", side_effect=AssertionError("a kernel ran")):
        yield


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("RNN", {"nonlinearity": "relu", "bidirectional": True}),
        ("GRU", {"num_layers": 2, "batch_first": True}),
        ("LSTM", {}),
        ("LSTM", {"num_layers": 3, "batch_first": True, "bias": False}),
    ],
)
@pytest.mark.parametrize("given_state", [False, True])
def test_drop_in_layers_match_pytorch(kind, options, given_state):
    ours, theirs = twins(kind, 7, 5, **options)
    x = torch.randn(3, 2, 7) if ours.batch_first else torch.randn(2, 3, 7)
    arguments = (x, random_state(ours, 3)) if given_state else (x,)
    assert_close(*(results_and_gradients(layer, *arguments) for layer in (ours, theirs)), 1e-6)


def test_one_step_of_inference_is_the_cells_own_code():
    layer, x = bt.nn.Recurrent("peephole", 7, 5), torch.randn(3, 7)
    with torch.no_grad():
        assert_close(layer.step(x)[0], layer.cells[0](x, torch.zeros(3, 5), torch.zeros(3, 5))[0], 0)
