"""No result depends on which thread comes first, or on how many turn up."""

import copy
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import pytest
import torch
from layer_checks import (
    assert_close,
    assert_matches_float64,
    guarded,
    plan_of,
    random_state,
    real_threads,
    results_and_gradients,
    threads,
    twins,
    untried,
)
from random_cells import HIDDEN, INPUTS, random_cell

import backthrough as bt
from backthrough.engine import disk_cache, plans
from backthrough.engine.cpu import backend, staging, tiling
from backthrough.engine.cpu.codegen import levels, step, weights
from backthrough.engine.cpu.codegen import threads as kernel_threads
from backthrough.engine.cpu.codegen.team import Order
from backthrough.engine.cpu.codegen.threads import Backward
from backthrough.engine.layout import Layout
from backthrough.structure import Recursive, from_edges


@contextmanager
def in_three_parts(last_first):
    """Every job is cut in three however small it is, and one thread does the parts in turn."""
    order = Order.LAST_TO_FIRST if last_first else Order.FIRST_TO_LAST
    with (
        pytest.MonkeyPatch.context() as changes,
        staging.staged(staging.THREADS, order),
        untried(),
        guarded(),
    ):
        for module, name, value in [
            (step, "THREADS_WORK", 1),
            (levels, "_WORK_PER_ROUND", 1),
            (weights, "WORTH_A_THREAD", 0),
            (kernel_threads, "WORTH_A_THREAD", 0),
            # These kernels are not the usual ones, so no cache may give or keep them.
            (plans, "_histories", {}),
            (backend, "_kernels", {}),
            (disk_cache, "read", lambda key: None),
            (disk_cache, "write", lambda key, machine_code: None),
        ]:
            changes.setattr(module, name, value)
        yield


def assert_parts_are_apart(layer, run):
    """Parts that added to the same memory would race, and here they round differently in the other order."""
    found = []
    for last_first in False, True:
        with in_three_parts(last_first):
            found.append(run(layer))
    torch.testing.assert_close(*found, rtol=0, atol=0)
    assert_close(found[0], run(copy.deepcopy(layer).double()))


def assert_sequences_parts_are_apart(layer, workers):
    x, lengths = torch.randn(9, 31, layer.cells[0].input_size), torch.randint(10, (31,))
    with threads(workers):
        assert_parts_are_apart(layer, lambda each: results_and_gradients(each, x, None, lengths))


@pytest.mark.slow
@pytest.mark.parametrize(("cell", "inputs", "workers"), [("gru", 131, 1), ("peephole", 3, 1), ("rnn", 7, 3)])
def test_a_layers_threads_never_add_to_the_same_memory(cell, inputs, workers):
    torch.manual_seed(0)
    assert_sequences_parts_are_apart(bt.nn.Recurrent(cell, inputs, 150), workers)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 5, 9])
def test_a_random_cells_crew_never_adds_to_the_same_memory(seed, monkeypatch):
    torch.manual_seed(seed)
    layer = bt.nn.Recurrent(random_cell(seed)[0], INPUTS, HIDDEN)
    program = plan_of(layer.cells[0]).kernels.program
    monkeypatch.setattr(tiling, "_FIRST_CACHE", 8)  # Its few weights then count as a wide layer's.
    assert tiling.choose_tiling(program, lanes=8)[0].shared
    assert_sequences_parts_are_apart(layer, workers=1)


@pytest.mark.slow
@pytest.mark.parametrize("cell", ["lstm", "child-sum"])
def test_a_trees_threads_never_add_to_the_same_memory(cell):
    torch.manual_seed(0)
    edges = [(node, int(child)) for node in range(40, 120) for child in torch.randint(node // 2, (2,))]
    forest = from_edges([node % 9 for node in range(120)], edges)
    x = torch.randn(len(forest.symbols), 5)
    assert_parts_are_apart(
        Recursive(cell, 5, 19, 2), lambda each: results_and_gradients(each, x, call=partial(each, forest))
    )


def test_two_real_threads_give_a_wide_layer_pytorchs_gradients():
    torch.manual_seed(0)
    (ours, theirs), x = twins("GRU", 40, 256), torch.randn(30, 24, 40)
    with real_threads(2):
        first, *others = (results_and_gradients(ours, x) for _ in range(4))
    assert_close(first, results_and_gradients(theirs.double(), x))
    torch.testing.assert_close(others, [first] * 3, rtol=0, atol=0)


def test_the_same_threads_give_the_same_bits():
    layer, x = bt.nn.Recurrent("lstm", 7, 33), torch.randn(20, 70, 7)
    with threads(2):
        first, *others = (results_and_gradients(layer, x) for _ in range(4))
    torch.testing.assert_close(others, [first] * 3, rtol=0, atol=0)


def test_python_threads_share_a_layer():
    layer = bt.nn.Recurrent("gru", 7, 33)
    inputs = [torch.randn(30 + k, 20 + k, 7) for k in range(24)]
    with ThreadPoolExecutor(2) as executor:
        together = list(executor.map(lambda x: results_and_gradients(layer, x), inputs))
    assert_close(together, [results_and_gradients(layer, x) for x in inputs], 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("cell", "ragged"), [("lstm", True), ("gru", False)])
def test_a_crew_shares_a_wide_layers_columns_and_gives_the_same_bits_at_any_size(cell, ragged):
    torch.manual_seed(0)
    layer, x = bt.nn.Recurrent(cell, 131, 230, bidirectional=True), torch.randn(40, 5, 131)
    arguments = x, random_state(layer, 5), torch.tensor([33, 0, 40, 1, 29]) if ragged else None
    tiling = plan_of(layer.cells[0]).kernels.tiling
    assert tiling.hoisted and tiling.shares_columns(Layout.padded(40, 5), 2)
    found = []
    for size in 1, 3, 64:
        with guarded(), patch.object(torch, "get_num_threads", lambda size=size: size):
            found.append(results_and_gradients(layer, *arguments))
    torch.testing.assert_close(found[1:], [found[0]] * 2, rtol=0, atol=0)
    with guarded(), threads(2):
        assert_matches_float64(layer, *arguments)
        assert_close(found[0], results_and_gradients(layer, *arguments), 1e-5)


def test_a_crew_gives_the_same_bits_whether_or_not_its_threads_turn_up():
    layer, x, found = bt.nn.LSTM(131, 230), torch.randn(20, 2, 131), []
    for present in 1, 2, 5:
        with patch.object(torch, "get_num_threads", lambda: 5), real_threads(present):
            found.append(results_and_gradients(layer, x))
    torch.testing.assert_close(found[1:], [found[0]] * 2, rtol=0, atol=0)


def test_a_wide_layers_memory_does_not_grow_with_the_threads():
    kernels = plan_of(bt.nn.Recurrent("lstm", 512, 512).cells[0]).kernels
    driver, sizes = kernels.launcher.driver(Backward((True,), True)), set()
    for count in 8, 16, 64:
        with patch.object(torch, "get_num_threads", lambda count=count: count):
            sizes.add(driver.workspace_size(kernels.workers(Layout.padded(100, 64))))
    assert sizes == {driver.workspace_size(1)}
