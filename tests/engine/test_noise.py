"""A seed gives a compiled step the noise that the plain loop gets, however its tensors lie in memory."""

import pytest
import torch
from layer_checks import assert_close, launches, plain_scan
from torch.nn.functional import dropout

import backthrough as bt


def seeded(scan, draw):
    torch.manual_seed(0)
    state, xs = torch.randn(6, 6, requires_grad=True), torch.randn(3, 6, 6)
    last, _ = scan(lambda h, x: (draw(h + x), None), state, xs)
    return last, torch.autograd.grad(last.square().sum(), state), torch.rand(2)


DRAWS = {
    "plain": lambda h: dropout(h.clone() * 2, 0.5),
    # This makes the same calls as the one above, whose results are remembered by then.
    "transposed": lambda h: dropout(h.T * 2, 0.5).T,
    "permuted": lambda h: dropout(h.view(6, 2, 3).permute(2, 0, 1), 0.5).permute(1, 2, 0).flatten(1),
    "product": lambda h: dropout(torch.einsum("bi,bj->jbi", h, h / 6), 0.5).sum(0),
    "matmul": lambda h: dropout((torch.ones(6, 6).tril() @ h[..., None])[..., 0], 0.5),
    "uniform": lambda h: h * torch.rand_like(h.T).T,
    "normal": lambda h: h + torch.randn_like(h.T).T,
    "contiguous": lambda h: h + torch.randn_like(h.T, memory_format=torch.contiguous_format),
    "in place": lambda h: h * torch.empty_like(h.T).exponential_().T,
    "with gaps": lambda h: h + torch.empty(6, 12)[:, ::2].normal_(),
    "bernoulli": lambda h: h * torch.bernoulli(h.T.sigmoid()).T,
    "one chance": lambda h: h * torch.bernoulli(h.detach().T, 0.5).T,
}


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_noise_follows_the_order_of_memory(draw):
    with launches() as calls:
        found = seeded(bt.scan, draw)
    assert calls.call_count == 2
    assert_close(found, seeded(plain_scan, draw))


class NoisyGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: gradient * torch.rand(gradient.shape))


@pytest.mark.parametrize(
    ("draw", "cause"),
    [
        (lambda h: NoisyGradient.apply(h + torch.randn_like(h)), "NoisyGradientBackward draws random"),
        (lambda h: dropout(h, 0.5).T, "out of order"),
    ],
)
def test_noise_that_cannot_be_drawn_before_the_loop_is_left_to_it(draw, cause):
    with pytest.warns(UserWarning, match=cause):
        assert_close(seeded(bt.scan, draw), seeded(plain_scan, draw))
