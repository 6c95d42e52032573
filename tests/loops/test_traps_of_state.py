"""Python's own numbers, containers and objects may change from step to step, out of sight."""

# ruff: noqa: B023
import functools
import itertools
from collections import deque

import numpy as np
import pytest
import torch
from loop_checks import Traps, cell, check, zero

trap = Traps()
calls = 0


@trap
def a_number_that_changes_by_no_rule(x, w):
    h, a, b = zero(), 1, 1
    for row in x:
        a, b = b, (a + b) % 7
        h = cell(row * a, h, w)
    return h, a, b


@trap
def a_number_that_decays(x, w):
    h, gain = zero(), 1
    for row in x:
        gain *= 0.9
        h = cell(row * gain, h, w)
    return h, gain


def counted(x):
    global calls
    calls += 1
    return x if calls != 30 else -x


@trap
def a_global_counter(x, w):
    global calls
    h, calls = zero(), 0
    for row in x:
        h = cell(counted(row), h, w)
    return h, calls


@trap
def a_counter_in_a_closure_a_default_and_a_class(x, w):
    class Tally:
        count = 0

        @property
        def next(self):
            type(self).count += 1
            return self.count

    def tick(seen=[0]):  # noqa: B006
        nonlocal ticks
        ticks, seen[0] = ticks + 1, seen[0] + 2
        return seen[0]

    h, ticks, tally = zero(), 0, Tally()
    for row in x:
        h = cell(row, h, w) * (tick() + tally.next) / 120
    return h, ticks, tick(), Tally.count


@trap
def a_list_that_is_read_back(x, w):
    hs = [zero(), zero()]
    for row in x:
        hs.append(cell(row, hs[-2], w) / len(hs))
    return hs


@trap
def a_list_that_is_read_by_another_name(x, w):
    hs = [zero()]
    both, h = (hs,), zero()
    for row in x:
        h = cell(row, h + both[0][len(both[0]) // 2], w)
        hs.append(h)
    return hs


@trap
def a_list_that_grows_as_it_is_iterated(x, w):
    h, rows = zero(), list(x[:20])
    for k, row in enumerate(rows):
        h = cell(row, h, w)
        if k < 15:
            rows.append(h)
    return h, len(rows)


@trap
def a_delay_line(x, w):
    line, queue = [zero()] * 3, deque([zero()] * 2, 2)
    for row in x:
        line.append(cell(row, line.pop(0) + queue[0], w))
        queue.append(line[0])
    return line


@trap
def a_state_that_starts_as_a_constant(x, w):
    h = c = start = zero() + 0.3
    for row in x:
        h = cell(row, h - start, w) if h is not start else row
        c = c + h
    return h, c


@trap
def a_closure_over_the_step_number(x, w):
    h, getters = zero(), []
    row = lambda: x[t]  # noqa: E731
    for t in range(len(x)):
        h = cell(row(), h, w)
        getters.append(lambda: t)
    return h, row(), getters[3]()


@trap
def an_iterator(x, w):
    h, count = zero(), itertools.count()
    for row in x:
        h = cell(row / (1 + next(count)), h, w)
    return h


@trap
def an_array_that_is_written(x, w):
    h, seen = zero(), np.zeros(1)
    for row in x:
        seen += 0.1
        h = cell(row * seen[0], h, w)
    return h, seen


@trap
def an_attribute_of_a_tensor(x, w):
    h, other, w.uses = zero(), zero(), 0
    for row in x:
        w.uses += 1
        other.uses = w.uses
        h = cell(row, h, w)
    return h, w.uses, other.uses


@trap
def an_object_that_the_state_hands_on(x, w):
    notes = {"gain": 0.5}
    state = zero(), notes
    for row in x:
        state = cell(row, state[0], w) * state[1]["gain"], state[1]
    return state, state[1] is notes


@trap
def a_key_made_from_the_step_number(x, w):
    h, table = zero(), {}
    for t in range(0, len(x), 2):
        h = table[t % 2] = cell(x[t], h, w)
    return table


@trap
def a_class_that_only_the_state_leads_to(x, w):
    class State:
        made = 0

        def __init__(self, h):
            self.h = h
            type(self).made += 1

    state = State(zero())
    for row in x:
        state = type(state)(cell(row, state.h, w))
    return state.h, State.made


@trap
def a_cache(x, w):
    h, cache, first = zero(), {}, functools.cache(lambda: torch.rand(3, 4))
    for row in x:
        h = cell(cache.setdefault("first", row) + first(), h, w)
    return h, cache


@trap
def a_generator_that_reads_a_temporary_after_the_loop(x, w):
    h = doubled = zero()
    lazy = enumerate(doubled * k for k in range(3))
    for row in x:
        doubled = 2 * h
        h = 0.5 * h + row
    return list(lazy)


@pytest.mark.parametrize("function", trap.loops)
def test_it_gives_what_python_gives(function):
    check(function)
