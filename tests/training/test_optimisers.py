import copy

import torch
from torch import nn

from backthrough.training.optimisers import AdamW, RowAdagrad


def test_adamw_is_torchs_to_the_bit_also_when_a_weight_has_no_gradient():
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5))
    theirs = copy.deepcopy(ours)
    own, judge = (
        AdamW(ours.parameters(), 0.1, 0.2),
        torch.optim.AdamW(theirs.parameters(), weight_decay=0.2, fused=True),
    )
    for step, x in enumerate(torch.randn(6, 3, 5)):
        for model in ours, theirs:
            model.zero_grad()
            model[: 1 + step % 2](x).square().sum().backward()
        judge.param_groups[0]["lr"] = 0.1 * 0.9**step
        with torch.no_grad():
            own.step(0.9**step)
        judge.step()
    assert all(map(torch.equal, ours.parameters(), theirs.parameters()))


def test_with_one_number_a_row_it_is_torchs_adagrad():
    torch.manual_seed(0)
    first = torch.randn(6, 1)
    ours, theirs = (
        nn.Embedding.from_pretrained(first.clone(), False, sparse=sparse) for sparse in (True, False)
    )
    own, judge = RowAdagrad(ours.weight, 0.2), torch.optim.Adagrad(theirs.parameters(), 0.1)
    for ids in torch.randint(5, (8, 4)):
        for embedding in ours, theirs:
            embedding.zero_grad()
            (embedding(ids) - 3).square().sum().backward()
        with torch.no_grad():
            own.step(0.5)
        judge.step()
    torch.testing.assert_close(ours.weight, theirs.weight)
    assert ours.weight[5] == first[5]


def test_a_row_moves_along_its_gradient():
    embedding = nn.Embedding.from_pretrained(torch.zeros(2, 2), False, sparse=True)
    (embedding(torch.tensor([1])) @ torch.tensor([1.0, 7.0])).backward()
    with torch.no_grad():
        RowAdagrad(embedding.weight, 0.5).step(1)
    # The gradient's root mean square is 5.
    torch.testing.assert_close(embedding.weight, torch.tensor([[0, 0], [-0.1, -0.7]]))
