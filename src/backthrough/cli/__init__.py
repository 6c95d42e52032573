"""The command line: arguments in, Rich output out.

PyTorch and pandas are imported inside the commands, so that help and mistyped flags answer at once.
"""

import io
import os
import sys
import warnings
from collections.abc import Callable, Sequence

from cyclopts import App, CycloptsError, MissingArgumentError, Parameter, UnusedCliTokensError

from backthrough.cli import commands
from backthrough.cli.preview import preview
from backthrough.console import plain_console, say
from backthrough.errors import InputError
from backthrough.settings import TASKS
from backthrough.version import __version__

REFUSED = 2
INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    tokens = list(sys.argv[1:] if arguments is None else arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a column's name may be beyond a pipe's encoding
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: _complain(f"Warning: {message}")
            _app(tokens)(tokens)
        sys.stdout.flush()
    except (InputError, CycloptsError) as refusal:
        _complain(f"Error: {_explain(refusal)}")
        return REFUSED
    except KeyboardInterrupt:
        resume = " Finished fits are kept: repeat the command, without --overwrite, to resume."
        _complain("Interrupted." + (resume if tokens[:1] in (["compare"], ["demo"]) else ""))
        return INTERRUPTED
    except BrokenPipeError:  # as after `| head`; Python flushes once more on its way out
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        if error.strerror is None:
            raise
        _complain(f"Error: {error.strerror}{f': {error.filename}' if error.filename else ''}.")
        return REFUSED
    return 0


def _app(tokens: Sequence[str]) -> App:
    app = App(
        name="backthrough",
        help="Find which recurrent cell suits your data, whether the difference is real, "
        "and how far back it learns.",
        version=__version__,
        default_parameter=Parameter(negative=(), consume_multiple=True, json_list=False),
        help_format="plaintext",
        print_error=False,
        exit_on_error=False,
        verbose=False,
        suppress_keyboard_interrupt=False,
        result_action="return_none",
    )
    compare = App(name="compare", help="Compare cells and baselines on series, texts, trees or events.")
    if "compare" in tokens:
        for order, task in enumerate(TASKS):
            compare.command(commands.comparison(task), name=task, sort_key=order)
    app.command(commands.demo, sort_key=0)
    compare.sort_key = 1
    app.command(compare)
    others: list[Callable[..., None]] = [
        preview,
        commands.predict,
        commands.sample,
        commands.update,
        commands.report,
        commands.export,
        commands.clear_cache,
    ]
    for order, command in enumerate(others, 2):
        app.command(command, sort_key=order)
    return app


def _explain(refusal: Exception) -> str:
    if isinstance(refusal, UnusedCliTokensError) and refusal.unused_tokens:
        return f"Did not expect {' '.join(refusal.unused_tokens)!r}. Quote a name that has spaces in it."
    if isinstance(refusal, MissingArgumentError) and refusal.argument and refusal.argument.name.isupper():
        return f"{refusal.argument.name} is required, and goes before the flags."
    return str(refusal)


def _complain(message: str) -> None:
    say(plain_console(stderr=True), message)
