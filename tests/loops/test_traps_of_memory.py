"""Tensors that share memory in Python are apart in the kernels, and a write must not tell the two apart."""

import itertools

import pytest
import torch
from loop_checks import Traps, cell, check, zero

trap = Traps()


@trap
def a_buffer_that_is_read_back(x, w):
    out = torch.zeros_like(x)
    for t in range(len(x)):
        out[t] = cell(x[t], out[t - 1].clone(), w)
    return out


@trap
def a_buffer_that_is_read_ahead_through_a_view(x, w):
    h, rows = zero(), x.detach().clone()
    later = rows[1:]
    for t in range(len(x) - 1):
        h = later[t] = cell(rows[t].clone(), h, w).detach()
    return h, rows


@trap
def a_state_written_in_place_and_appended(x, w):
    h, hs = zero(), []
    for row in x:
        h.mul_(0.5).add_(row)
        hs.append(h)
    return torch.stack(hs)


@trap
def a_view_of_a_state_that_is_written_in_place(x, w):
    h, total = zero(), torch.zeros(3)
    column, views = h[:, 0], []
    for row in x:
        h += row
        total = total + column
        views.append(h[:, 1])
    return total, views


@trap
def an_output_that_the_next_step_writes_into(x, w):
    h, hs = zero(), []
    for row in x:
        h += row
        h = 0.5 * h
        hs.append(h)
    return hs


@trap
def an_output_that_is_cleared_at_one_step(x, w):
    h, before, hs = zero(), zero(), []
    for t, row in enumerate(x):
        if t == 22:
            before.zero_()
        before, h = h, 0.5 * h + row
        hs.append(h)
    return hs


@trap
def outputs_that_are_changed_after_the_loop(x, w):
    h, hs = zero(), []
    for row in x:
        h = 0.5 * h + row
        hs.append(h)
    h *= 2
    hs[5].add_(1)
    return torch.stack(hs)


@trap
def an_input_written_in_place(x, w):
    h, rows = zero(), x * 1
    for row in range(len(x)):
        rows[row] += 1
        h = 0.5 * h + rows[row]
    return h, rows


@trap
def an_array_that_shares_a_buffers_memory(x, w):
    h, out = zero(), torch.zeros(40, 3, 4)
    seen = out.numpy()[:, 0, 0]
    for t in range(len(x)):
        h = cell(x[t] + seen[t - 1], h, w)
        out[t] = h.detach()
    return h


@trap
def outputs_that_share_memory(x, w):
    h, starts, ends, wholes, columns = zero(), [], [], [], []
    for row in x:
        starts.append(h)
        h = 0.5 * h + row
        ends.append(h)
    for row in x:
        h = 0.5 * h + row
        wholes.append(h)
        columns.append(h[:, 0])
    ends[10].zero_(), wholes[10].zero_()
    return starts, columns


@trap
def the_first_state_among_the_outputs(x, w):
    h = first = zero()
    hs = []
    for row in x:
        hs.append(h)
        h = 0.5 * h + row
    first += 1
    return hs


@trap
def a_temporary_that_holds_the_state_before(x, w):
    h, hs = zero(), []
    for row in x:
        old = h
        h = 0.5 * h + row
        hs.append(h)
    old.mul_(3)
    for row in x:
        pair = {"old": h}
        h = 0.5 * h + row
        hs.append(h)
    pair["old"].zero_()
    return torch.stack(hs)


@trap
def a_constant_that_is_updated_after_the_loop(x, w):
    h, level = zero(), torch.ones(4)
    for row in x:
        h = cell(row - level, h, w)
    level += h.detach().mean(0)
    return h, level


@trap
def a_buffer_that_is_read_back_and_into_python(x, w):
    out = torch.ones(41, 3, 4)
    for t in range(len(x)):
        out[t + 1] = 0.5 * out[t] + x[t] * out.tolist()[20][0][0]
    return out


@trap
def a_last_state_with_a_view_of_it(x, w):
    h = part = zero()
    for row in x:
        h = 0.5 * h + row + 0.1 * part
        part = h.view(3, 4)
    h.mul_(2)
    return part


@trap
def a_last_state_that_is_a_row_of_the_input(x, w):
    h, before, rows = zero(), zero(), x * 1
    for row in rows:
        h, before = 0.5 * h + before, row
    return h, before.data_ptr() == rows[-1].data_ptr()


@trap
def a_state_that_one_branch_appends_again(x, w):
    h, hs = zero(), []
    for row in x:
        if row[0, 0] > 0:
            h = 0.5 * h + row
        hs.append(h)
    return [a is b for a, b in itertools.pairwise(hs)]


@trap
def a_state_that_branches_append_before_and_after(x, w):
    h, hs = zero(), []
    for row in x:
        if row[0, 0] > 0:
            hs.append(h := 0.5 * h + row)
        else:
            hs.append(h)
            h = h - row
    return [a is b for a, b in itertools.pairwise(hs)]


@pytest.mark.parametrize("function", trap.loops)
def test_it_gives_what_python_gives(function):
    check(function)
