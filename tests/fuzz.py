"""Check that random scans match float64 without their trial, pass it, and between them take every path.

python tests/fuzz.py [--programs 1000] [--seed FIRST] [--jobs 2]
"""

import argparse
import multiprocessing
import os
import random
import sys
import tempfile
import warnings
from collections import Counter
from functools import partial

import torch
from layer_checks import assert_close, launches, real_threads, scan_results, untried
from random_programs import PAIRS, STRATEGIES, RandomProgram, strategies
from torch.utils._pytree import tree_map

import backthrough as bt


def reached_by(seed):
    """Check one program. Return its strategies, or None if PyTorch's own float32 is too far from float64 to judge."""
    torch.manual_seed(seed)
    step = RandomProgram(random.Random(seed))
    scan = partial(bt.scan, reverse=step.reverse, lengths=step.lengths)
    train = partial(scan_results, scan, step, step.first, step.xs)

    @torch.no_grad()
    def infer():
        return scan(step.to(step.dtype), *tree_map(lambda each: each.to(step.dtype), (step.first, step.xs)))

    exact = train(torch.float64, plain=True)
    try:
        assert_close(train(plain=True), exact, 2e-5)
    except AssertionError:
        exact = None
    with real_threads(step.threads), warnings.catch_warnings(action="error", category=UserWarning):
        with untried(), strategies() as reached:
            found = train(step.dtype), infer()
        if exact:
            assert_close(found, (exact, exact[0]), 1e-4 if step.dtype is torch.float32 else 1e-12)
        with launches() as calls:
            train(step.dtype), infer()
    assert calls.call_count == 3
    return exact and reached


def missed_pairs(found):
    return [pair for pair in PAIRS if not any(reached and reached.issuperset(pair) for reached in found)]


def outcome(seed):
    try:
        return seed, reached_by(seed), None
    except Exception as error:
        return seed, None, " ".join(f"{type(error).__name__}: {error}".split())[:300]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--programs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=random.randrange(10**9))
    parser.add_argument("--jobs", type=int, default=2)
    options, found, failed = parser.parse_args(), [], 0
    print(f"From seed {options.seed}", flush=True)
    # A process never unloads a kernel, so each takes only so many programs.
    pool = multiprocessing.get_context("spawn").Pool(options.jobs, maxtasksperchild=100)
    with pool:
        for seed, reached, error in pool.imap(outcome, range(options.seed, options.seed + options.programs)):
            failed += bool(error)
            found += [] if error else [reached]
            print(seed, f"FAILED {error}" if error else " ".join(sorted(reached or ())), flush=True)
    counts = Counter(each for reached in found for each in reached or ())
    print(*(f"{name} {counts[name]}" for name in STRATEGIES), sep=", ")
    print(f"{len(PAIRS) - len(missed := missed_pairs(found))} of {len(PAIRS)} pairs were reached.", *missed)
    print(
        f"{found.count(None)} were too ill-conditioned to compare with float64, and only passed their trial."
    )
    print(f"{len(found)} passed, {failed} failed")
    return bool(failed or missed)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["BACKTHROUGH_CACHE"]:
        sys.exit(main())
