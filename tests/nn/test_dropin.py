"""bt.nn.RNN, LSTM and GRU against the layers that they stand in for."""

import copy
import pickle
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from layer_checks import assert_close, launches, random_state, results_and_gradients, twins
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.nn.utils.rnn import pack_sequence

import backthrough as bt

KINDS = ["RNN", "LSTM", "GRU"]


def make_input(form, steps, batch, batch_first):
    if form == "unbatched":
        return torch.randn(steps, 8)
    if form in ("sorted", "unsorted"):
        lengths = torch.randint(1, steps + 1, (batch,)).tolist()
        lengths = sorted(lengths, reverse=True) if form == "sorted" else lengths
        return pack_sequence([torch.randn(n, 8) for n in lengths], enforce_sorted=form == "sorted")
    shape = (batch, steps, 8) if batch_first else (steps, batch, 8)
    if form == "strided":
        return torch.randn(*shape, 2)[..., 1]
    return torch.randn(shape[1:]).expand(shape) if form == "expanded" else torch.randn(shape)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in KINDS),
        ("RNN", {"nonlinearity": "relu", "bias": False}),
        ("LSTM", {"proj_size": 4, "hidden_size": 9}),
        ("GRU", {"bias": False}),
    ],
)
@settings(max_examples=25)
@given(
    form=st.sampled_from(["padded", "strided", "expanded", "unbatched", "sorted", "unsorted"]),
    layers=st.integers(1, 3),
    flags=st.tuples(st.booleans(), st.booleans()),
    steps=st.integers(1, 9),
    batch=st.integers(1, 9),
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_every_option_matches(kind, options, form, layers, flags, steps, batch):
    torch.manual_seed(steps)
    batch_first, with_state = flags
    # Two directions of four units feed the next layer's eight inputs, so all layers share one kernel.
    shape = {"hidden_size": 4, "num_layers": layers, "bidirectional": layers > 1, "batch_first": batch_first}
    ours, theirs = twins(kind, 8, **shape | options)
    arguments = [make_input(form, steps, batch, batch_first)]
    if with_state:
        arguments.append(random_state(ours) if form == "unbatched" else random_state(ours, batch))
    with launches() as calls:
        found = results_and_gradients(ours, *arguments)
    assert calls.call_count == 2 * layers * (1 + ours.bidirectional)
    assert_close(found, results_and_gradients(theirs, *arguments))


@pytest.mark.parametrize("training", [True, False])
def test_dropout_between_layers_draws_pytorchs_masks(training):
    def run(layer):
        torch.manual_seed(1)
        return results_and_gradients(layer.train(training), x)

    x = torch.randn(5, 3, 8)
    assert_close(*map(run, twins("GRU", 8, 4, 2, dropout=0.5, bidirectional=True)))


@pytest.mark.parametrize("kind", KINDS)
def test_a_seed_gives_pytorchs_weights_and_copies_work(kind):
    def build(library):
        torch.manual_seed(0)
        return getattr(library, kind)(8, 4)

    ours, theirs, x = build(bt.nn), build(nn), torch.randn(5, 3, 8)
    assert isinstance(ours, type(theirs))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    theirs.load_state_dict(ours.state_dict())
    ours(x)
    for twin in copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)):
        assert type(twin) is type(ours)
        assert_close(twin(x), theirs(x))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_modes_without_gradients(mode):
    with mode(), launches() as calls:
        (ours, theirs), x = twins("GRU", 2, 3), torch.randn(5, 3, 2)
        assert_close(ours(x), theirs(x))
        assert not ours(x)[0].requires_grad
    assert calls.call_count == 2


@pytest.mark.parametrize("frozen", ["weight_hh", ""])
def test_frozen_weights(frozen):
    pair, x = twins("LSTM", 8, 4), torch.randn(5, 3, 8)
    for layer in pair:
        for name, weight in layer.named_parameters():
            weight.requires_grad_(not name.startswith(frozen))
    assert_close(*(results_and_gradients(layer, x) for layer in pair))


def test_results_may_be_changed_in_place():
    def run(layer):
        return results_and_gradients(layer, x, call=lambda x: [y.relu_() for y in layer(x)])

    x = torch.randn(5, 3, 8)
    assert_close(*map(run, twins("GRU", 8, 4)))


@pytest.mark.parametrize(
    "change", [parametrizations.weight_norm, lambda layer, name: prune.l1_unstructured(layer, name, 0.5)]
)
def test_weights_that_are_computed(change):
    pair, x = twins("LSTM", 8, 4), torch.randn(5, 3, 8)
    for layer in pair:
        change(layer, "weight_hh_l0")
    assert_close(*(results_and_gradients(layer, x) for layer in pair))


@pytest.mark.parametrize(
    "arguments",
    [
        [torch.zeros(5, 3, 7)],
        [torch.zeros(8)],
        [torch.zeros(0, 3, 8)],
        [torch.zeros(5, 3, 8).double()],
        [torch.zeros(5, 3, 8), torch.zeros(1, 2, 4)],
        [torch.zeros(5, 8), torch.zeros(1, 1, 4)],
    ],
)
def test_mistakes_raise_pytorchs_errors(arguments):
    def error(layer):
        with pytest.raises((RuntimeError, ValueError)) as caught:
            layer(*arguments)
        return repr(caught.value)

    ours, theirs = twins("GRU", 8, 4)
    assert error(ours) == error(theirs)


def test_accelerate_keeps_the_parameters_and_leaves_a_subclass_that_changes_pytorchs_forward():
    class Mine(nn.GRU):
        def permute_hidden(self, hx, permutation):
            return 2 * hx

    model, x = nn.ModuleList([nn.Sequential(nn.LSTM(8, 4)), Mine(8, 4)]), torch.randn(5, 3, 8)
    weights, expected = list(model.parameters()), model[0](x)
    assert bt.accelerate(model) is model
    assert (type(model[0][0]), type(model[1])) == (bt.nn.LSTM, Mine)
    assert all(old is new for old, new in zip(weights, model.parameters(), strict=True))
    with launches() as calls:
        assert_close(model[0](x), expected)
    assert calls.call_count == 1


def by_attribute(layer, weight):
    object.__setattr__(layer, "weight_hh_l0", weight)


def by_list(layer, weight):
    layer._flat_weights[1] = weight


def by_new_list(layer, weight):
    layer._flat_weights = [layer.weight_ih_l0, weight, *layer._flat_weights[2:]]


def by_dictionary(layer, weight):
    layer._parameters["weight_hh_l0"] = weight


@pytest.mark.parametrize("put", [by_attribute, by_list, by_new_list, by_dictionary])
def test_a_weight_counts_however_it_was_put_in(put):
    pair, x = twins("LSTM", 8, 4), torch.randn(5, 3, 8)
    weight, found = torch.randn(16, 4, requires_grad=True), []
    for layer in pair:
        layer(x)
        put(layer, weight)
        with launches() as calls:
            output = layer(x)[0]
        assert calls.call_count == (layer is pair[0])
        found.append([output, *torch.autograd.grad(output.sum(), weight)])
    assert_close(*found)
    assert len(bt.gradient_flow(pair[0], x).summary()) == 1  # Its replay would refuse any other weight.


def test_accelerate_converts_a_parametrised_layer_and_not_its_copy():
    layer, x = parametrizations.weight_norm(nn.GRU(8, 4), "weight_hh_l0"), torch.randn(5, 3, 8)
    twin = copy.deepcopy(layer)
    bt.accelerate(layer)
    with launches() as calls:
        assert_close(results_and_gradients(layer, x), results_and_gradients(twin, x))
    assert calls.call_count == 2
    assert not isinstance(bt.accelerate(copy.deepcopy(layer), enabled=False), bt.nn.GRU)
    assert type(parametrize.remove_parametrizations(layer, "weight_hh_l0")) is bt.nn.GRU


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(8, 4), nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.lstm(x)[0])


def test_fx_keeps_the_layer_whole_and_runs_its_hooks_once():
    model, x = bt.accelerate(Tagger()), torch.randn(5, 3, 8)
    model.lstm.register_forward_pre_hook(lambda _, args: (2 * args[0],))
    traced = torch.fx.symbolic_trace(model)
    assert [node.target for node in traced.graph.nodes if node.op == "call_module"] == ["lstm", "head"]
    with launches() as calls:
        assert_close(traced(x), model(x))
    assert calls.call_count == 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:torch.quantize_per_tensor")
def test_quantisation_names_the_way_back_and_then_works():
    if torch.backends.quantized.engine not in torch.backends.quantized.supported_engines:
        pytest.skip("This build of PyTorch has no default quantisation engine.")
    model = bt.accelerate(nn.ModuleList([nn.LSTM(8, 4)]))
    with pytest.warns(UserWarning, match="enabled=False"):
        torch.ao.quantization.quantize_dynamic(model)
    quantised = torch.ao.quantization.quantize_dynamic(bt.accelerate(model, enabled=False))
    assert isinstance(quantised[0], torch.ao.nn.quantized.dynamic.LSTM)


def test_accelerate_warns_only_when_nothing_ends_up_on_the_kernels():
    with pytest.warns(UserWarning, match="converted nothing"):
        bt.accelerate(nn.LSTMCell(8, 4))
    with warnings.catch_warnings(action="error"):
        bt.accelerate(bt.accelerate(Tagger()))
