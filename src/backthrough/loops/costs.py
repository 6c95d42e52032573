"""Decide from the sizes alone whether the kernels would be faster, so that the same call always runs the same way.

The times are microseconds, from the part `sizes` of benchmarks/accelerated.py. Only their ratios matter.
"""

import math

from backthrough.loops.symbolic.step import Step
from backthrough.loops.symbolic.stops import ForTheseSizes

# Each pair is for inference and for training.
_CALL = (3, 10)  # This is what Python spends on one of PyTorch's functions,
_ELEMENT = (1e-4, 5e-4)  # and on each element of its result.
_CAPTURE = (750, 1100)  # This is what a run costs us before its first step,
_TRACED_CALL = (30, 35)  # with this much for each function.
_ROW = (1, 2)  # Appending a row costs this much.
_GATHERED = (1.5e-3, 0)  # The kernels gather strided inputs, and in training Python's gradient does worse.

_LARGEST_WEIGHT = 1 << 22
_LARGEST_ON_A_BRANCH = 4096


def steps_to_gain(steps: list[Step]) -> int:
    """Return the fewest steps that pay for a capture. Raises a `Refusal` if the run has fewer."""
    first, tape = steps[0], steps[0].tape
    if any(tensor.numel() >= _LARGEST_WEIGHT for tensor in tape.weights()):
        raise ForTheseSizes("is so wide that PyTorch's own products are as fast")
    given = (*tape.outside.values(), *tape.originals.values(), *tape.read_whole)
    mode, calls = (
        tape.training and any(tensor.requires_grad for tensor in given),
        len(tape.entries) + len(tape.inputs) / 2,
    )
    made = sum(tape.values[slot].numel() for entry in tape.entries for slot in entry.results)
    rows = [tape.values[each.slot] for each in tape.inputs]
    saved = calls * _CALL[mode] + made * _ELEMENT[mode] - len(first.kept) * _ROW[mode]
    if (saved := saved - _GATHERED[mode] * sum(row.numel() for row in rows if not row.is_contiguous())) <= 0:
        raise ForTheseSizes("reads so much at each step that the kernels would not gain")
    fewest = math.ceil((_CAPTURE[mode] + len(steps) * calls * _TRACED_CALL[mode]) / saved)
    if first.run.steps < fewest:
        raise ForTheseSizes("is too short to gain")
    return fewest


def check_paths(steps: list[Step]) -> None:
    """Every path is computed at every step, and its weights one by one."""
    if any(tensor.numel() > _LARGEST_ON_A_BRANCH for step in steps for tensor in step.tape.weights()):
        cause, place = (
            "branches on its data, with too many weights to go both ways",
            steps[0].tape.tests[0].place,
        )
        raise ForTheseSizes(cause, "Choose with torch.where.", place)
