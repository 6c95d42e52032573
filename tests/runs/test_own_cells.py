import warnings

import pytest
import torch
from samples import compare_sample, sample

import backthrough as bt
from backthrough.runs.files import read_document, write_document
from backthrough.runs.own_cells import fixed_outputs

OVER_TIME = """
import torch, backthrough as bt

class Mine(bt.Cell):
    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, hidden_size)
        self.mix = torch.nn.Linear(input_size + hidden_size, hidden_size)

    def forward(self, x, h):
        return torch.tanh(0.9 * self.mix(torch.cat([x, h], -1)))  # {remark}
"""
ON_TREES = """
import torch
from backthrough.cells.trees import TREE_CELLS

class Mine(TREE_CELLS["rnn"]):
    def forward(self, *given):
        return 0.9 * super().forward(*given)  # {remark}
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "code"), [("events", OVER_TIME), ("trees", ON_TREES)], ids=["time", "trees"]
)
def test_a_cell_is_known_again_by_what_it_computes(task, code, tmp_path):
    def cell(name, code):
        (tmp_path / f"{name}.py").write_text(code.format(remark=name))
        return f"{tmp_path / name}.py:Mine"

    run = compare_sample(task, tmp_path / "run", cells=cell("first", code))
    with warnings.catch_warnings(action="error"):
        again = bt.load(run.path, cells=cell("reworded", code))
    assert again.predict(sample(task), model="Mine").equals(run.predict(sample(task), model="Mine"))
    changed = cell("changed", code.replace("0.9", "0.89"))
    with pytest.raises(bt.InputError, match="Mine no longer computes what it did"):
        bt.load(run.path, cells=changed)

    older = read_document(run.path / "settings.json")
    del older["own_outputs"]
    write_document(run.path / "settings.json", older)
    with pytest.warns(UserWarning, match="The code of Mine has changed"):
        bt.load(run.path, cells=changed)


def test_the_callers_random_numbers_are_left_alone():
    before = torch.get_rng_state()
    assert len(fixed_outputs(bt.cells.CELLS["lstm"])) == 32 and torch.equal(torch.get_rng_state(), before)
