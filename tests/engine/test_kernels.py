"""Generated code against the float64 reference and torch.nn, with its memory watched."""

import dataclasses
from itertools import product

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from layer_checks import (
    CELLS,
    assert_close,
    assert_matches_float64,
    floats_in,
    guarded,
    launches,
    plan_of,
    random_state,
    results_and_gradients,
    threads,
    twins,
    uneven_sum,
)
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_map

import backthrough as bt
from backthrough.engine import plans
from backthrough.engine.autograd import run_fused
from backthrough.engine.cpu import backend, jit, pool
from backthrough.engine.cpu.codegen.target import Target, host
from backthrough.engine.cpu.codegen.threads import Backward, Forward
from backthrough.engine.cpu.sequences import SequenceKernels
from backthrough.engine.ir.graph import Signature
from backthrough.engine.layout import Layout
from backthrough.engine.reference import unroll
from backthrough.engine.tracing.trace import Step, trace
from backthrough.nn import stepping

AWKWARD = st.sampled_from([1, 7, 33])
SEEDS = st.integers(0, 1000)


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize(("inputs", "hidden"), [(1, 1), (7, 33), (33, 7)])
@settings(max_examples=8)
@example(batch=101, steps=7, ragged=True, workers=2, seed=0)  # several tiles a worker
@given(batch=AWKWARD, steps=AWKWARD, ragged=st.booleans(), workers=st.integers(1, 3), seed=SEEDS)
def test_results_and_gradients_match_float64(cell, inputs, hidden, batch, steps, ragged, workers, seed):
    torch.manual_seed(seed)
    layer = bt.nn.Recurrent(cell, inputs, hidden, bidirectional=True)
    lengths = torch.randint(steps + 1, (batch,)) if ragged else None
    with threads(workers):
        assert_matches_float64(layer, torch.randn(steps, batch, inputs), random_state(layer, batch), lengths)


@pytest.mark.parametrize(
    ("kind", "inputs", "hidden"), [("RNN", 1, 1), ("LSTM", 7, 33), ("GRU", 33, 7), ("GRU", 131, 150)]
)
@settings(max_examples=12)
@example(batch=101, steps=5, packed=False, workers=1)
@given(batch=st.integers(1, 110), steps=st.integers(1, 12), packed=st.booleans(), workers=st.integers(1, 3))
def test_kernels_stay_inside_their_buffers(kind, inputs, hidden, batch, steps, packed, workers):
    torch.manual_seed(batch)
    ours, theirs = twins(kind, inputs, hidden, bidirectional=True)
    x, state = torch.randn(steps, batch, inputs), random_state(ours, batch)
    with guarded() as fenced, threads(workers):
        for weight in ours.parameters():
            weight.data = fenced(weight)
        if packed:
            x = pack_padded_sequence(x, torch.randint(1, steps + 1, (batch,)), enforce_sorted=False)
        x = x._replace(data=fenced(x.data)) if packed else fenced(x)
        found = results_and_gradients(ours, x, tree_map(fenced, state))
    assert_close(found, results_and_gradients(theirs.double(), x, state))


def test_the_guard_zones_notice_a_stray_write():
    with pytest.raises(AssertionError), guarded():
        buffer = pool.take(5, torch.float32)
        buffer.floats.base[(buffer.address - buffer.floats.base.ctypes.data) // 4 + 5] = 0


@pytest.mark.slow
@pytest.mark.parametrize(("lanes", "registers"), [(4, 16), (4, 32), (8, 16), (16, 32)])
def test_each_vector_width_runs(lanes, registers, monkeypatch):
    # LLVM splits vectors that are wider than this processor's.
    monkeypatch.setattr(
        backend, "host", lambda: dataclasses.replace(host(), lanes=lanes, registers=registers)
    )
    torch.manual_seed(0)
    layer = bt.nn.Recurrent("gru-cho", 7, 75)
    assert f"vectors of {lanes} floats" in layer.explain()
    with guarded():
        assert_matches_float64(layer, torch.randn(5, 29, 7), random_state(layer, 29), torch.randint(6, (29,)))


@pytest.mark.parametrize(
    ("target", "header"),
    [
        (Target("x86_64-unknown-linux-gnu", "skylake-avx512", "", 16, 32), b"\x7fELF"),
        (Target("x86_64-unknown-linux-gnu", "x86-64", "", 4, 16), b"\x7fELF"),
        (Target("aarch64-unknown-linux-gnu", "generic", "+neon", 4, 32), b"\x7fELF"),
        (Target("arm64-apple-darwin", "apple-m1", "+neon", 4, 32), b"\xcf\xfa\xed\xfe"),
    ],
    ids=["avx512", "sse2", "neon", "apple"],
)
def test_other_processors_get_an_object_file(target, header):
    kernels = SequenceKernels(plan_of(bt.nn.Recurrent("rnn", 7, 33).cells[0]).kernels.program, target)
    for variant in Forward(saving=True), Backward(for_rows=(True,), for_weights=True):
        assert jit.assemble(kernels.launcher.driver(variant).emit()).startswith(header)


@pytest.mark.parametrize("cell", CELLS)
def test_the_cells_python_runs_only_on_the_reference_loop(cell, monkeypatch):
    layer, x = bt.nn.Recurrent(cell, 7, 33), torch.randn(9, 2, 7, requires_grad=True)
    assert layer.explain().startswith("Fused")
    layer(x)  # The trial runs it too, once.
    steps = []
    monkeypatch.setattr(
        stepping, "advance", lambda *args, step=stepping.advance: steps.append(1) or step(*args)
    )
    with launches() as calls:
        layer(x)[0].sum().backward()
        assert (calls.call_count, len(steps)) == (2, 0)
        with bt.reference():
            assert "reference() is active" in layer.explain()
            layer(x)[0].sum().backward()
        assert (calls.call_count, len(steps)) == (2, 9)


@pytest.mark.parametrize("kind", ["RNN", "LSTM", "GRU"])
@pytest.mark.parametrize("value", [1e4, -1e4, torch.inf, -torch.inf, torch.nan])
@pytest.mark.filterwarnings("ignore:TF32")
def test_extreme_inputs_behave_as_in_pytorch(kind, value):
    torch.manual_seed(0)
    x = torch.randn(5, 3, 7)
    x[2, 1, 4] = value
    # PyTorch's step-by-step code; its oneDNN LSTM swallows NaN.
    with torch.backends.mkldnn.flags(enabled=False):
        found, expected = (results_and_gradients(layer, x) for layer in twins(kind, 7, 33))
    for ours, theirs in zip(floats_in(found), floats_in(expected), strict=True):
        assert torch.equal(ours.isnan(), theirs.isnan()) and torch.equal(ours.isinf(), theirs.isinf())
        assert_close(ours.nan_to_num(0, 1, -1), theirs.nan_to_num(0, 1, -1))


@pytest.mark.parametrize("learned_constant", [False, True])
def test_a_step_takes_several_inputs_and_a_constant_for_each_sequence(learned_constant):
    def step(a, b, constant, h):
        new = (a @ weight + b * constant + h).tanh()
        return new, new

    shapes = (5, 4, 2), (5, 4, 3), (4, 3), (4, 3), (2, 3)
    a, b, constant, h, weight = tensors = [torch.randn(shape, requires_grad=True) for shape in shapes]
    constant.requires_grad_(learned_constant)
    program, _ = trace(Step(step, step, Signature((2, 3), (3,), (3,))), [weight])
    lengths, sources = torch.tensor([2, 5, 0, 3]), [tensor for tensor in tensors if tensor.requires_grad]
    with guarded():
        fused = run_fused(backend.Cpu().along_time(program, a.device), Layout.padded(5, 4, lengths), tensors)
        found = fused, torch.autograd.grad(uneven_sum(fused), sources)
    own = unroll(lambda x, h: [[y] for y in step(*x, constant, *h)], [a, b], [h], lengths)
    assert_close(found, (own, torch.autograd.grad(uneven_sum(own), sources)))


def test_a_tape_lives_as_long_as_its_graph():
    def gradients(layer):
        first, second = (uneven_sum(layer(x)) for x in inputs)
        found = [torch.autograd.grad(first, list(layer.parameters()), retain_graph=True)]
        layer(inputs[1] * 3)  # would take over a tape that had been given back
        return [*found, torch.autograd.grad(first + second, list(layer.parameters()))]

    inputs = torch.randn(2, 6, 5, 7)
    assert_close(*map(gradients, twins("LSTM", 7, 33)))


def test_inference_saves_nothing():
    with launches() as calls, torch.no_grad():
        bt.nn.LSTM(7, 33)(torch.randn(4, 2, 7))
    assert [call.args[0].variant for call in calls.call_args_list] == [Forward(saving=False)]


def test_denormals_work_again_after_a_call():
    bt.nn.LSTM(7, 33)(torch.randn(4, 2, 7))
    assert (torch.tensor(1e-38) / 100).item() > 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, h, weights: (x[:, :, :6], h, weights), "shape"),
        (lambda x, h, weights: (x, h[:1], weights), "shape"),
        (lambda x, h, weights: (x.double(), h, weights), "float32"),
        (lambda x, h, weights: (x, h.to("meta"), weights), "on the CPU"),
        (lambda x, h, weights: (x.to_sparse(), h, weights), "dense"),
        (lambda x, h, weights: (x, h, [weights[0][:5], *weights[1:]]), "elements"),
    ],
)
def test_tensors_are_checked_before_a_pointer_is_passed(change, message):
    cell = bt.nn.Recurrent("rnn", 7, 33).cells[0]
    plan = plan_of(cell)
    x, h, weights = change(
        torch.randn(3, 2, 7), torch.randn(2, 33), plan.prologue(plans.survey(cell).tensors)
    )
    with pytest.raises(RuntimeError, match=message):
        plan.kernels.forward(Layout.padded(3, 2), [x, h, *weights])


def test_the_pool_recycles_and_stays_bounded(monkeypatch):
    monkeypatch.setattr(pool, "_idle", [])
    monkeypatch.setattr(pool, "IDLE_BYTES", 8 << 20)
    tensor = pool.zeros((300, 1000), torch.float32)
    view, address = tensor[3], tensor.data_ptr()
    del tensor
    other = pool.zeros([300_000], torch.float32)
    assert other.data_ptr() != address
    del view
    assert pool.zeros([300_000], torch.float32).data_ptr() == address
    held = [pool.zeros([300_000], torch.float32) for _ in range(20)]
    held.clear()
    assert 0 < sum(4 * buffer.size for buffer in pool._idle) <= 8 << 20


def test_a_result_does_not_hold_on_to_a_much_larger_buffer(monkeypatch):
    monkeypatch.setattr(pool, "_idle", [])
    address = pool.tape(1_000_000, torch.float32).data_ptr()
    result = pool.zeros([300_000], torch.float32)
    assert result.data_ptr() != address and pool.tape(300_000, torch.float32).data_ptr() == address


def test_an_output_of_inference_can_grow():
    with torch.no_grad():
        assert len(bt.nn.LSTM(7, 33)(torch.randn(40, 400, 7))[0].resize_(41, 400, 33)) == 41


def test_a_kept_call_serves_only_tensors_that_lie_alike():
    ours, theirs = twins("LSTM", 7, 33)
    base, state = torch.randn(12, 12, 14), random_state(ours, 6)
    views = [
        base[:6, :6, :7],
        base[::2, ::2, ::2],
        base[6:, :6, 7:].transpose(0, 1),
        base[:6, :6, :7].clone(),
    ]
    views += [base[:1, :6, :7].expand(6, 6, 7), torch.randn(6, 6, 7, dtype=torch.cfloat).conj().imag]
    for x, first in [*product(views, [None, (state[0], state[0]), state])] * 2:
        results = [layer(x, first)[0] for layer in (ours, theirs)]
        slopes = [
            torch.autograd.grad(y.sum(), layer.parameters())
            for y, layer in zip(results, (ours, theirs), strict=True)
        ]
        assert_close((results[0], slopes[0]), (results[1], slopes[1]), 1e-5)
