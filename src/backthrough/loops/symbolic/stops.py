"""These end a symbolic step early. No `except Exception` in the user's code can swallow one."""

import threading
from typing import Any

from backthrough.engine.places import Place


class _Thread(threading.local):
    def __init__(self) -> None:
        self.audit: Any = None  # These are those of the symbolic step, while one runs.
        self.tape: Any = None
        self.signals: list[int] = []  # Their handlers were put off, as they came in the middle of a step.
        self.stop: Stop | None = (
            None  # It is the first that the step met, which a bare `except` may have hidden.
        )


this_thread = _Thread()


class Stop(BaseException):
    def __init__(self, *arguments: object) -> None:
        super().__init__(*arguments)
        if this_thread.tape is not None and this_thread.stop is None:
            this_thread.stop = self


class Again(Stop):
    """Something has been learned about the loop, and the step must be run again with it."""


class Refusal(Stop):
    """The loop must run as Python. The cause completes the sentence "The loop ...", and the advice is a sentence."""

    def __init__(self, cause: str, advice: str = "", place: Place | None = None) -> None:
        super().__init__(cause)
        self.cause, self.advice, self.place = cause, advice, place


class ForTheseSizes(Refusal):
    """A call with other shapes may fare better."""


class ForThisData(Refusal):
    """The next call may fare better."""


class NotYet(Refusal):
    """The next few steps must run as Python. Those after them may be alike."""

    def __init__(self, cause: str, advice: str = "", steps: int = 1, place: Place | None = None) -> None:
        super().__init__(cause, advice, place)
        self.steps = steps


def failure(error: Exception) -> Refusal:
    """Python is left to raise the error itself, at the step at which it arises."""
    message = str(error).strip().partition("\n")[0]
    refusal = ForTheseSizes(f"raises {type(error).__name__} ({message})")
    refusal.__cause__ = error
    return refusal
