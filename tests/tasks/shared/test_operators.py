"""Cells that ONNX has no operator for, in ONNX Runtime."""

import onnx
import onnxruntime
import pytest
import torch
from layer_checks import assert_close
from torch import nn

import backthrough as bt
from backthrough.tasks.shared.graph import Graph
from backthrough.tasks.shared.operators import recurrent


class Mine(bt.Cell):
    """Has dropout, a buffer, and a narrow state that it returns as it came."""

    states = ("h", "bias")

    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, hidden_size)
        self.inner, self.drop = nn.GRUCell(input_size, hidden_size), nn.Dropout(0.5)
        self.register_buffer("leak", torch.rand(hidden_size))

    @property
    def state_sizes(self):
        return self.hidden_size, 1

    def forward(self, x, h, bias):
        return self.leak * h + self.inner(self.drop(x), h) + bias, bias


class Branching(Mine):
    def forward(self, x, h, bias):
        return (h + 1 if x.sum() > 0 else h), bias


def exported(layer):
    graph = Graph()
    x = graph.input("x", onnx.TensorProto.FLOAT, ["steps", "batch", layer.input_size], "")
    y = recurrent(graph, x, layer.cells[0])
    graph.output("y", graph.Cast(y, to=onnx.TensorProto.DOUBLE), ["steps", "batch", layer.hidden_size], "")
    return graph.model({})


@pytest.mark.slow
@pytest.mark.parametrize("cell", ["mingru", "lru", "slstm", "mlstm", "deltanet", Mine])
def test_onnx_runtime_agrees_at_any_batch_size_and_length(cell):
    torch.manual_seed(0)
    layer = bt.nn.Recurrent(cell, 3, 19)
    for weight in layer.parameters():
        weight.detach().add_(0.2 * torch.randn_like(weight))
    model = exported(layer)
    assert layer.training and __file__.encode() not in model.SerializeToString()
    onnx.checker.check_model(model, full_check=True)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for steps, batch in (1, 1), (30, 5):
        x = torch.randn(steps, batch, 3)
        (found,) = session.run(None, {"x": x.numpy()})
        assert_close(torch.from_numpy(found), layer.eval().double()(x.double())[0])


def test_a_step_that_branches_on_its_data_is_refused():
    with pytest.raises(bt.InputError, match="The step of Branching cannot be written as ONNX"):
        exported(bt.nn.Recurrent(Branching, 3, 4))
