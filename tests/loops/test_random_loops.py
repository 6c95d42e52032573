"""Loops drawn from the forms and the traps must give what Python gives, whether or not they compile."""

import linecache
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from loop_checks import check

HEADS = [
    "for t in range(T):\n        row = x[t]",
    "for t in range(T - 1, -1, -1):\n        row = x[t]",
    "for t in range(1, T - 1):\n        row = x[t - 1] + x[t + 1]",
    "for t in reversed(range(0, T, 2)):\n        row = x[t : t + 1][0]",
    "for t, row in enumerate(x):",
    "for row, t in zip(x.transpose(0, 1).unbind(1), range(T)):",
    "for t, row in enumerate(list(x)):",
]
STARTS = ["torch.zeros(3, 4)", "c", "x[0]", "x[0] * 1", "box.h", "out[0]"]
STATEMENTS = [
    *["h = 0.5 * h + row"] * 4,
    *["hs.append(h)", "out[t] = h", "c = h", "h, c = c, h", "box.h = 0.5 * box.h + h", "h = h - 0.1 * box.h"]
    * 2,
    "h = h.detach()",
    "h = h * gain",
    "h = h + 0.01 * t",
    "h = h + 0.1 * torch.randn(3, 4)",
    "h = 0.5 * (h + hs[-1])",
    "h = h + 0.1 * hs[0]",
    "h = h + 0.1 * out[t - 1].clone()",
    "h = h + 0.1 * first",
    "h = h * (0.9 if h is c else 0.8)",
    "hs.append((h, t)[0][:, :])",
    "pairs.append({'h': c, 'n': n})",
    "hs[-1] = c",
    "grown = torch.cat([grown, h[None]])",
    "total = total + h",
    "kept += row.detach()",
    "kept = kept + 1",
    "kept.mul_(0.5)",
    "h = h + 0.1 * kept",
    "hs.append(kept)",
    "h = h + 0.1 * view",
    "n += 1",
    "n = t",
    "gain *= 0.99",
    "box.n += 2",
    "out[n % T] = c",
    "last = c * 2",
    "table[t % 2] = h",
    "table['h'] = table.get('h', 0) + h",
    "continue",
    "break",
]
TESTS = [
    "t > 0",
    "t == 0",
    "t == 33",
    "t < 19",
    "t % 16 == 0",
    "t % 2",
    "n > 20",
    "row[0, 0] > 0",
    "row[0, 0] > 1.8",
    "row[0, 0] > 9",
]
RESULTS = [
    "h",
    "c",
    "t",
    "hs",
    "out",
    "total",
    "kept",
    "n",
    "gain",
    "last",
    "vars(box)",
    "table",
    "pairs",
    "grown",
]
TEMPLATE = """
import torch
from types import SimpleNamespace

def loop(x, w):
    T, n, gain, total, last, table, pairs = len(x), 0, 1, 0, None, {{}}, []
    c, kept, out, grown = torch.ones(3, 4), torch.zeros(3, 4), torch.zeros_like(x), torch.zeros(0, 3, 4)
    box, view = SimpleNamespace(h=torch.zeros(3, 4), n=0), kept[0]
    h = first = {start}
    hs = [h]
    {head}
        {body}
    return {results}
"""
_names = count()

plain = st.sampled_from([each for each in STATEMENTS if each not in ("continue", "break")])
guarded = st.builds("if {}: {}".format, st.sampled_from(TESTS), st.sampled_from(STATEMENTS))
bodies = st.lists(st.one_of(plain, plain, plain, guarded), max_size=5).flatmap(
    lambda lines: st.permutations(["h = 0.5 * h + row", *lines])
)
loops = st.builds(
    TEMPLATE.format,
    start=st.sampled_from(STARTS),
    head=st.sampled_from(HEADS),
    body=bodies.map("\n        ".join),
    results=st.lists(st.sampled_from(RESULTS), min_size=3, unique=True).map(", ".join),
)


def defined(text):
    name, space = f"<loop {next(_names)}>", {"__name__": "drawn"}
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    exec(compile(text, name, "exec"), space)
    return space["loop"]


@pytest.mark.slow
def test_random_loops():
    explanations = []

    @settings(max_examples=100)
    @given(loops)
    def agrees(text):
        explanations.append(check(defined(text)))

    agrees()
    assert not any("fault of Backthrough" in each for each in explanations)
    assert sum("Compiled" in each for each in explanations) > len(explanations) / 2
