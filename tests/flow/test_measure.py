import copy
import random

import numpy as np
import pytest
import torch
from torch import nn

import backthrough as bt


class Classifier(nn.Module):
    def __init__(self, layer=None):
        super().__init__()
        self.words, self.drop = nn.Embedding(9, 3), nn.Dropout(0.5)
        self.layer = layer or nn.GRU(3, 4, batch_first=True)
        self.norm, self.head = nn.BatchNorm1d(4), nn.Linear(4, 2)

    def forward(self, tokens):
        noise = 1e-3 * (torch.randn(4) + random.random() + np.random.rand())
        return self.head(self.norm(self.layer(self.drop(self.words(tokens)))[0][:, -1] + noise))


TOKENS = torch.arange(18).reshape(3, 6) % 9


def random_states():
    return torch.get_rng_state().tolist(), random.getstate(), repr(np.random.get_state())


def test_the_model_and_the_random_state_are_left_as_they_were():
    model = Classifier()
    model(TOKENS).sum().backward()
    model.head.eval()
    weights, gradients = copy.deepcopy(model.state_dict()), [w.grad.clone() for w in model.parameters()]
    modes, states = [module.training for module in model.modules()], random_states()
    bt.gradient_flow(model, TOKENS, loss=lambda scores: scores.square().mean())
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    torch.testing.assert_close([w.grad for w in model.parameters()], gradients, rtol=0, atol=0)
    assert [module.training for module in model.modules()] == modes
    assert random_states() == states
    assert not model.layer._forward_hooks


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_works_where_gradients_are_off(mode):
    layer, x = nn.GRU(3, 4), torch.randn(5, 2, 3)
    expected = bt.gradient_flow(layer, x).to_frame()
    with mode():
        assert bt.gradient_flow(layer, x.clone()).to_frame().equals(expected)


def test_the_result_shows_itself():
    flow = bt.gradient_flow(Classifier(), TOKENS)
    assert list(flow.to_frame()) == ["layer", "measure", "step", "log10", "q25", "q75"]
    assert "layer.l0" in repr(flow) and "the model's output" in repr(flow)
    state = flow.to_frame().query("measure == 'state'")["log10"].tolist()
    assert any(list(trace.y) == pytest.approx(state, rel=1e-3) for trace in flow.plot().data)
    assert "half_life" in flow._repr_html_() and "Plotly.newPlot" in flow._repr_html_()


class Doubled(nn.GRU):
    def forward(self, x):
        return super().forward(2 * x)


class OutputOnly(nn.GRU):
    def forward(self, x):
        return super().forward(x)[0], None


class Unused(Classifier):
    def forward(self, tokens):
        return self.words(tokens)


class Detached(Classifier):
    def forward(self, tokens):
        state = None
        for word in self.words(tokens).split(1, 1):
            state = self.layer(word, state)[1].detach()
        return state


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: nn.Embedding(9, 3), "no recurrent layer"),
        (lambda: torch.tanh, "must be a torch.nn.Module"),
        (lambda: Classifier(Doubled(3, 4, batch_first=True)), "'layer' gave other results than a replay"),
        (lambda: Classifier(OutputOnly(3, 4, batch_first=True)), "cannot be replayed"),
        (Unused, "never called"),
        (Detached, "6 of its calls form no loop"),
    ],
)
def test_a_model_that_cannot_be_measured_is_refused(model, message):
    with pytest.raises(bt.InputError, match=message):
        bt.gradient_flow(model(), TOKENS)


def test_bad_inputs_and_losses_are_refused():
    layer, x = nn.GRU(3, 4), torch.randn(5, 2, 3)
    with pytest.raises(bt.InputError, match="not finite"):
        bt.gradient_flow(layer, x * torch.nan)
    with pytest.raises(bt.InputError, match="does not depend"):
        bt.gradient_flow(layer, x, loss=lambda result: result[0].detach().sum())
    with pytest.raises(bt.InputError, match="must return a tensor"):
        bt.gradient_flow(layer, x, loss=lambda result: result[0].sum().item())
    with pytest.raises(bt.InputError, match="must be a function"):
        bt.gradient_flow(layer, x, loss=torch.tensor(1.0))


def test_chaos_is_measured_but_hides_no_mismatch():
    layer, x = nn.RNN(1, 32, bidirectional=True), 0.1 * torch.randn(150, 4, 1)
    for weight in (layer.weight_hh_l0, layer.weight_hh_l0_reverse):
        nn.init.normal_(weight, std=4 / 32**0.5)
    assert (layer(x)[0] - copy.deepcopy(layer).double()(x.double())[0]).abs().max() > 0.1
    assert set(bt.gradient_flow(layer, x).summary()["gradient"]) == {"explodes"}
    layer.register_forward_hook(lambda _, __, result: (1.01 * result[0], result[1]))
    with pytest.raises(bt.InputError, match="replay"):
        bt.gradient_flow(layer, x)


def precisions():
    cudnn = torch.backends.cudnn
    return [cudnn.allow_tf32, cudnn.rnn.fp32_precision, torch.backends.cuda.matmul.fp32_precision]


def test_the_model_runs_without_tf32_and_the_settings_come_back():
    class OnCudnn(nn.LSTM):
        """Rounds its input to ten bits, as cuDNN does when it may."""

        def forward(self, x):
            if torch.backends.cudnn.allow_tf32 or torch.backends.cudnn.rnn.fp32_precision == "tf32":
                x = x.half().float()
            return super().forward(x)

    before = precisions()
    assert before[0]
    assert len(bt.gradient_flow(OnCudnn(3, 8), 30 * torch.randn(20, 4, 3)).summary()) == 1
    assert precisions() == before
