"""A stream in Python gives what its model gives on the whole sequence."""

import copy

import numpy as np
import pytest
import torch
from layer_checks import threads
from stream_models import built, with_head
from torch import nn

import backthrough as bt
from backthrough.engine.cpu.codegen import pointwise
from backthrough.engine.ir.operations import Pointwise


@pytest.mark.parametrize(
    "name", ["scan", "padded once", "grouped", "shifts", "echo", "heads", "learned start"]
)
def test_frames_give_the_whole_sequence(name):
    live, case = built(name)
    x, y = case(701)
    np.testing.assert_allclose(np.stack([live(frame) for frame in x]), y, atol=2e-5)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return with_head(nn.LSTM(3, 8, batch_first=True), 8).requires_grad_(False)


@pytest.fixture
def live(model):
    return bt.stream(model, torch.randn(1, 20, 3))


def test_blocks_frames_tensors_and_arrays_mix(model, live):
    x = torch.randn(1, 40, 3)
    parts = [
        live(x[:, :7]),
        live(x[:, 7].requires_grad_())[:, None],
        live(x[:, 8:8]),
        live(x[:, 8:30].double()),
    ]
    rest = live(x[:, 30:].double().numpy())
    torch.testing.assert_close(torch.cat([*parts, torch.from_numpy(rest)], 1), model(x))


def test_the_state_can_be_read_set_and_reset(model, live):
    x = torch.randn(1, 10, 3)
    first, state = live(x), live.state
    torch.testing.assert_close(state, tuple(each[0] for each in model.layers[0](x)[1]))
    twin, second = copy.deepcopy(live), live(x)
    live.state = state
    assert torch.equal(live(x), second) and torch.equal(twin(x), second) and not torch.equal(first, second)
    live.reset()
    assert torch.equal(live(x), first)
    with pytest.raises(bt.InputError, match=r"shapes \[\(1, 8\), \(1, 8\)\], not \[\(1, 8\)\]"):
        live.state = state[:1]


@pytest.mark.parametrize(("hidden", "streams"), [(8, 3), (64, 101), (256, 1)])
def test_streams_are_independent_on_any_threads(hidden, streams):
    model, x = nn.LSTM(40, hidden, batch_first=True), torch.randn(streams, 150, 40)
    with threads(2), torch.no_grad():
        live = bt.stream(model, x[:1, :5])
        live.reset(streams=streams)
        torch.testing.assert_close(live(x), model(x)[0])


@pytest.mark.parametrize("name", ["across the batch", "unbatched"])
def test_streams_get_an_axis_of_their_own_where_the_model_has_none(name):
    live, case = built(name)
    live.reset(streams=2)
    x, y = (np.stack(each, 1) for each in zip(case(11), case(11), strict=True))
    np.testing.assert_allclose(np.stack([live(frame) for frame in x]), y, atol=1e-6)
    live.reset()
    time = x.ndim - 2
    np.testing.assert_allclose(live(np.moveaxis(x, 0, time)), np.moveaxis(y, 0, time), atol=1e-6)


@pytest.mark.parametrize("shape", [(3,), (1, 4), (120, 3), (2, 5, 3), (1, 1, 1, 3)])
def test_a_frame_of_the_wrong_shape_is_refused(live, shape):
    with pytest.raises(bt.InputError, match=r"the shape \(1, 3\) and a block \(1, steps, 3\)"):
        live(torch.zeros(shape))


@pytest.mark.parametrize("wrapped", [False, True])
def test_the_model_is_left_as_it_was_and_its_weights_are_copied(wrapped):
    class Remembering(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.hidden, self.drop = nn.GRU(3, 4), torch.randn(1, 4), nn.Dropout()
            with pytest.warns(FutureWarning):
                self.head = nn.utils.weight_norm(nn.Linear(4, 1))

        def forward(self, x):
            y, self.hidden = self.layer(x.mul_(2), self.hidden)
            return self.head(self.drop(y))

    model, x = Remembering(), torch.randn(30, 3)
    hidden, given, random_state = model.hidden, x.clone(), torch.get_rng_state()
    live = bt.stream((lambda x: model(x)) if wrapped else model, x, time=0)
    assert model.hidden is hidden and model.drop.training and torch.equal(x, given)
    assert torch.equal(torch.get_rng_state(), random_state)
    expected = model.eval()(given).detach()
    model.layer.weight_hh_l0.data.zero_()
    torch.testing.assert_close(live(x), expected)


def test_tokens_are_streamed_and_one_past_the_table_gives_nan():
    model, tokens = (
        nn.Sequential(nn.Embedding(20, 4), nn.GRU(4, 5, batch_first=True)),
        torch.randint(20, (2, 30)),
    )
    live = bt.stream(model, tokens[:, :1])
    torch.testing.assert_close(live(tokens), model(tokens)[0].detach())
    assert live(torch.tensor([19, 20])).isnan().all(1).tolist() == [False, True]


def counting(x):
    return bt.scan(lambda n, v: ((n + 1) % 3, v * n), torch.ones(4, dtype=torch.long), x)[1]


@pytest.mark.parametrize(
    "model",
    [
        counting,
        lambda x: nn.functional.pad((9 * x).long(), (0, 0, 2, -2), value=7).float(),
        lambda x: ((9 * x).long() // (x.long().abs() + 1)).float(),
        lambda x: torch.cat([x.tanh(), x[:, 4:]], 1),
    ],
    ids=["integer state", "delayed integers", "integer division", "no further columns"],
)
def test_integers_and_empty_parts_are_streamed(model):
    x = torch.randn(50, 4, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(bt.stream(model, x[:5], time=0)(x), model(x))


def test_a_masked_value_is_missing():
    live = bt.stream(lambda x: x.nan_to_num(5), np.zeros((3, 2), ">f8"), time=0)
    assert live(np.ma.masked_equal([1, -999], -999)).tolist() == [1, 5]


def test_the_default_type_may_be_float64(model):
    x = torch.randn(1, 9, 3)
    torch.set_default_dtype(torch.float64)
    try:
        live = bt.stream(model, x)
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(live(x), model(x))


def test_a_wrong_kernel_fails_the_check_on_an_example_of_zeros(monkeypatch, tmp_path):
    monkeypatch.setenv("BACKTHROUGH_CACHE", str(tmp_path))
    monkeypatch.setitem(pointwise.EMITTERS, Pointwise.TANH, lambda x: x)
    with pytest.raises(bt.InputError, match="differ from its whole call"):
        bt.stream(lambda x: (0.123 * x).tanh(), torch.zeros(1, 1, 2))
