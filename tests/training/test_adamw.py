import copy

import torch
from torch import nn

from backthrough.training.adamw import AdamW


def test_it_is_torchs_to_the_bit_also_when_a_weight_has_no_gradient():
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5))
    theirs = copy.deepcopy(ours)
    optimizers = (
        AdamW(ours.parameters(), 0.1, 0.2),
        torch.optim.AdamW(theirs.parameters(), 0.1, weight_decay=0.2, fused=True),
    )
    for step, x in enumerate(torch.randn(6, 3, 5)):
        for model, optimizer in zip((ours, theirs), optimizers, strict=True):
            optimizer.zero_grad()
            optimizer.param_groups[0]["lr"] *= 0.9
            model[: 1 + step % 2](x).square().sum().backward()
            optimizer.step()
    assert all(map(torch.equal, ours.parameters(), theirs.parameters()))
