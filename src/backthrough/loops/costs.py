"""Decide from the sizes alone whether the kernels would be faster, so that the same call always runs the same way."""

from backthrough.loops.symbolic.step import Step
from backthrough.loops.symbolic.stops import ForTheseSizes

_LARGEST_ON_A_BRANCH = 4096


def check_gain(steps: list[Step]) -> None:
    pass


def check_paths(steps: list[Step]) -> None:
    """Every path is computed at every step, and its weights one by one."""
    if any(tensor.numel() > _LARGEST_ON_A_BRANCH for step in steps for tensor in step.tape.outside.values()):
        place = steps[0].tape.tests[0].place
        raise ForTheseSizes(
            "branches on its data, with too many weights to take both ways", "Choose with torch.where.", place
        )
