"""Try a step's kernels once for each use, and keep the outcome in the process and on disk."""

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from backthrough.engine import disk_cache, torch_private
from backthrough.engine.backend import FailedTrial, Kernels
from backthrough.engine.tracing.calls import Recording
from backthrough.engine.tracing.samples import on_samples
from backthrough.engine.trial.judging import Case, judge
from backthrough.engine.trial.plain import apart

_faults: dict[str, str] = {}  # After one fault, a step's kernels serve no use at all.
_passed: set[str] = set()


class Trial:
    """A trial holds what is known of the kernels that were made from one recording."""

    def __init__(self, kernels: Kernels[Any], recording: Recording) -> None:
        self.kernels, self.recording = kernels, recording
        self._tried: set[Hashable] = set()

    @property
    def failure(self) -> FailedTrial | None:
        return FailedTrial(_faults[self._subject]) if self._subject in _faults else None

    def require(
        self, kind: Hashable, tensors: Sequence[Tensor | None], make_case: Callable[[], Case]
    ) -> None:
        """Raise `Unsupported` unless the kernels are right for this kind of call.

        Which `tensors` get a gradient decides the machine code that runs, so each such choice is a use of its own.
        """
        if torch_private.transforms_are_active():  # They run the kernels both with a tape and without.
            for training in {torch.is_grad_enabled(), False}:
                with on_samples(), torch.set_grad_enabled(training):
                    self.require(kind, tensors, make_case)
            return
        use = kind, torch.is_grad_enabled() and tuple([t is not None and t.requires_grad for t in tensors])
        if use not in self._tried and not self.failure:
            self._try(disk_cache.key(self._subject, repr(use)), make_case)
            self._tried.add(use)
        if _faults and (failure := self.failure):
            raise failure

    def _try(self, key: str, make_case: Callable[[], Case]) -> None:
        if (fault := b"" if key in _passed else disk_cache.read(key)) is None:
            with apart():
                outcome = judge(make_case(), self.recording)
            fault = outcome.fault.encode(errors="replace")
            if outcome.lasting:
                disk_cache.write(key, fault)
        if fault:
            _faults[self._subject] = fault.decode()
        else:
            _passed.add(key)

    @cached_property
    def _subject(self) -> str:
        """Two steps that were traced to one program are tried apart, as either tracing could be wrong.

        Shapes are left out, so that a new size of batch needs no new trial. The program has the widths.
        """
        calls = [
            (call.name, call.detached, *map(_literal, (*call.args, *call.kwargs.values())))
            for call in self.recording.calls
        ]
        return disk_cache.key(
            self.kernels.program.text(), self.kernels.machine, torch.__version__, repr(calls)
        )


def _literal(argument: Any) -> Any:
    return argument if isinstance(argument, int | float | str | torch.dtype) else None
