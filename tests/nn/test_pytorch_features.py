"""The rest of PyTorch gives right answers around our layers, through the reference where need be."""

import copy
import io

import numpy as np
import onnxruntime
import pytest
import torch
from layer_checks import (
    CELLS,
    assert_close,
    floats_in,
    launches,
    random_state,
    results_and_gradients,
    twins,
    uneven_sum,
)
from torch.utils.checkpoint import checkpoint

import backthrough as bt
from backthrough.nn import native, stepping

pytestmark = pytest.mark.slow

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


class OnReference(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = copy.deepcopy(layer)

    def forward(self, *arguments):
        with bt.reference():
            return self.layer(*arguments)


@pytest.fixture(params=["drop-in", "recurrent"])
def pair(request):
    """A layer on the kernels, and one with equal weights that is not."""
    torch.manual_seed(0)
    if request.param == "drop-in":
        return twins("GRU", 8, 4, bidirectional=True)
    layer = bt.nn.Recurrent("lstm", 8, 4, bidirectional=True)
    return layer, OnReference(layer)


def double_backward(layer, x):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(layer(x)[0].square().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), [x, *layer.parameters()])


def func_grad(layer, x):
    weights = dict(layer.named_parameters())
    return list(
        torch.func.grad(lambda w: uneven_sum(torch.func.functional_call(layer, w, x)))(weights).values()
    )


def swapped_weights(layer, x):
    return torch.func.functional_call(layer, {name: w * 2 for name, w in layer.named_parameters()}, x)


def forward_mode(layer, x):
    return torch.func.jvp(lambda x: layer(x)[0], (x,), (x.cos(),))


def jacobian_by_func(layer, x):
    return torch.func.jacrev(lambda x: layer(x)[0][-1])(x)


def jacobian_by_batched_gradients(layer, x):
    return torch.autograd.functional.jacobian(lambda x: layer(x)[0][-1], x, vectorize=True)


def in_float64(layer, x):
    return results_and_gradients(layer.double(), x)


def checkpointed(layer, x):
    return results_and_gradients(layer, x, call=lambda x: checkpoint(layer, x, use_reentrant=False))


@pytest.mark.parametrize(
    "use",
    [
        *(double_backward, func_grad, swapped_weights, forward_mode, jacobian_by_func),
        *(jacobian_by_batched_gradients, in_float64, checkpointed),
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_feature(pair, use):
    x = torch.randn(4, 3, 8)
    assert_close(*(use(layer, x) for layer in pair))


def test_vmap_over_recurrent():
    layer, xs = bt.nn.Recurrent("lstm", 8, 4), torch.randn(2, 4, 3, 8)
    assert_close(torch.func.vmap(lambda x: layer(x)[0])(xs), torch.stack([layer(x)[0] for x in xs]))


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.filterwarnings("ignore")
def test_onnx_export(pair, dynamo):
    layer, x, file = pair[0].eval(), torch.randn(2, 3, 8), io.BytesIO()
    if dynamo:
        model = torch.onnx.export(layer, (x,), verbose=False, optimize=False).model_proto.SerializeToString()
    else:
        torch.onnx.export(layer, (x,), file, dynamo=False)
        model = file.getvalue()
    session, x = onnxruntime.InferenceSession(model), torch.randn(2, 3, 8)
    found = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert_close([torch.tensor(np.array(each)) for each in found], floats_in(pair[1](x)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_takes_a_drop_in_layer():
    class Model(torch.nn.Module):
        def forward(self, x):
            return self.layer(x)

    model, x = Model(), torch.randn(4, 3, 8)
    model.layer, theirs = twins("LSTM", 8, 4)
    assert_close(torch.jit.script(model)(x), theirs(x))


def test_compile_keeps_the_kernels_in_one_graph():
    torch.manual_seed(0)
    layer = bt.nn.Recurrent("lstm", 8, 4, bidirectional=True, batch_first=True)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for batch, steps in (3, 5), (6, 2):
        arguments = (
            torch.randn(batch, steps, 8),
            random_state(layer, batch),
            torch.randint(steps + 1, (batch,)),
        )
        with launches() as calls:
            found = results_and_gradients(layer, *arguments, call=compiled)
        assert calls.call_count == 4
        assert_close(found, results_and_gradients(OnReference(layer), *arguments))


def test_compile_notices_a_changed_cell():
    layer, x = bt.nn.Recurrent("rnn", 8, 4), torch.randn(4, 3, 8)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        for layer.cells[0].nonlinearity in "tanh", "relu":
            assert_close(compiled(x), OnReference(layer)(x))


def test_compile_around_a_drop_in_layer():
    (ours, theirs), x = twins("GRU", 8, 4), torch.randn(4, 3, 8)
    compiled = torch.compile(lambda x: ours(x * 2)[0].sin(), backend="aot_eager")
    with launches() as calls:
        found = results_and_gradients(ours, x, call=compiled)
    assert calls.call_count == 2
    assert_close(found, results_and_gradients(theirs, x, call=lambda x: theirs(x * 2)[0].sin()))


@pytest.mark.parametrize(
    ("cell", "options"), [("rnn", {}), ("lstm", {}), ("lstm", {"proj_size": 3}), ("gru", {})]
)
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("lengths", [None, [2, 0, 4]])
def test_the_route_to_cudnn_is_right_on_the_cpu_too(cell, options, bias, lengths, monkeypatch):
    layer = bt.nn.Recurrent(cell, 8, 4, bidirectional=True, bias=bias, **options).double()
    arguments = torch.randn(5, 3, 8), random_state(layer, 3), lengths and torch.tensor(lengths)
    expected = results_and_gradients(layer, *arguments)
    monkeypatch.setattr(native, "_is_on_cuda", lambda cell: True)
    monkeypatch.delattr(stepping, "unroll")
    assert_close(results_and_gradients(layer, *arguments), expected, 1e-12)


def test_a_cell_that_cudnn_would_get_wrong_stays_off_it(monkeypatch):
    class Doubled(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    monkeypatch.setattr(native, "_is_on_cuda", lambda cell: True)
    cell = bt.cells.GRU(8, 4)
    assert native.on_cudnn(cell)
    cell.from_x = Doubled(8, 12)
    assert not native.on_cudnn(cell) and not native.on_cudnn(bt.cells.LSTM(8, 4, proj_size=4))


@needs_cuda
@pytest.mark.parametrize("cell", CELLS)
def test_on_cuda_only_the_standard_cells_use_cudnn(cell):
    layer, x = bt.nn.Recurrent(cell, 8, 4, 2, bidirectional=True), torch.randn(5, 3, 8)
    expected = results_and_gradients(layer, x, None, [5, 0, 2])
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        found = results_and_gradients(layer.cuda(), x.cuda(), None, [5, 0, 2])
    assert_close([y.cpu() for y in floats_in(found)], expected)
    assert ("cuDNN" in layer.explain()) == (cell in ("rnn", "lstm", "gru"))


@needs_cuda
@pytest.mark.parametrize("kind", ["RNN", "LSTM", "GRU"])
def test_on_cuda_the_drop_in_layers_use_cudnn(kind):
    (ours, theirs), x = (layer.cuda() for layer in twins(kind, 8, 4)), torch.randn(5, 3, 8).cuda()
    assert "Cudnn" in ours(x)[0].grad_fn.name()
    assert_close(ours(x), theirs(x))
