import pytest
from torch import nn

import backthrough as bt


class Mine(nn.GRU):
    def permute_hidden(self, hx, permutation):
        return 2 * hx


def test_each_layer_gets_a_line_with_its_path_and_the_cause():
    model = nn.ModuleDict(
        {
            "fast": bt.nn.LSTM(8, 4),
            "absent": bt.nn.GRU(8, 4, device="meta"),
            "plain": nn.GRU(8, 4),
            "mine": Mine(8, 4),
            "any": bt.nn.Recurrent("lstm", 8, 4),
            "tree": bt.structure.Recursive("gru", 8, 4),
            "cell": nn.LSTMCell(8, 4),
            "head": nn.Linear(4, 1),
        }
    )
    lines = {line.split()[0]: line.split("): ", 1)[1] for line in bt.explain(model).splitlines()}
    assert list(lines) == list(model)[:-1]
    assert lines["any"] == model["any"].explain()
    assert lines["fast"] == f"{lines['any']} A small call of a few steps goes to PyTorch's operators."
    assert lines["tree"] == model["tree"].explain()
    for name, words in {
        "absent": "not on meta",
        "plain": "not converted",
        "mine": "subclass",
        "cell": "step",
    }.items():
        assert words in lines[name]
    with bt.reference():
        assert "reference() is active" in bt.explain(model["fast"])


def test_a_model_without_layers_and_a_thing_that_is_no_model():
    assert "no recurrent layer" in bt.explain(nn.Linear(4, 1))
    with pytest.raises(bt.InputError, match="must be a torch"):
        bt.explain(len)
