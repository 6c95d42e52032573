"""The declarations of options become flags."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any, TypeVar

from cyclopts import Group, Parameter

from backthrough.settings import Execution, Settings, StreamSettings, flag
from backthrough.settings.options import REQUIRED, Declaration, Options, declarations
from backthrough.settings.reading import ReadOptions, SeriesOptions

Command = TypeVar("Command", bound=Callable[..., None])

DATA = Group("Data and model", sort_key=1)
READING = Group("Reading the file", sort_key=2)
TRAINING = Group("Training", sort_key=3)
RUNNING = Group("Running", sort_key=4)


def with_flags(
    cls: type[Options], *, only: Collection[str] | None = None, defaults: Mapping[str, Any] | None = None
) -> Callable[[Command], Command]:
    """Show a command's `**options` to Cyclopts as the options of `cls`.

    Only the flags that were typed arrive, so the others can come from a config file or the defaults.
    `defaults` are those that the command sets in place of the class's.
    """

    def decorate(command: Command) -> Command:
        own = inspect.signature(command, eval_str=True).parameters.values()
        parameters = [each for each in own if each.kind is not each.VAR_KEYWORD]
        # Help lists the options that a command adds before the general ones for reading.
        for name, declared in sorted(
            declarations(cls).items(), key=lambda item: item[1].owner is ReadOptions
        ):
            if only is None or name in only:
                default = (defaults or {}).get(name, declared.default)
                parameters.append(_parameter(name, declared, default, _group(cls, declared)))
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {each.name: each.annotation for each in parameters}
        return command

    return decorate


def _group(cls: type[Options], declared: Declaration) -> Group | str:
    """Choose the heading in help by the class that first declared the option."""
    if not issubclass(cls, Settings):
        return RUNNING if cls is Execution else "Parameters"
    if declared.owner in SeriesOptions.__mro__:
        return DATA if declared.default is REQUIRED else READING
    return TRAINING if declared.owner in StreamSettings.__mro__ else DATA


def _parameter(name: str, declared: Declaration, default: Any, group: Group | str) -> inspect.Parameter:
    hint, placeholder = declared.hint, declared.details.get("placeholder")
    # Cyclopts would round 1.5 epochs, so numbers stay text until the settings read them.
    for number, letter in ((int, "N"), (float, "X")):
        if hint in (number, number | None):
            hint, placeholder = str, placeholder or letter
        elif hint in (tuple[number, ...], tuple[number, ...] | None):  # type: ignore[valid-type]
            hint, placeholder = tuple[str, ...], placeholder or letter
    if placeholder and hint in (tuple[str, ...], tuple[str, ...] | None):
        placeholder += "..."
    details = Parameter(
        help=declared.details["help"] + _describe_default(default),
        metavar=placeholder,
        group=group,
        show_default=False,
        negative=flag(f"no_{name}") if declared.default is True or hint == bool | None else (),
    )
    keyword = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, keyword, default=None, annotation=Annotated[hint, details])


def _describe_default(value: Any) -> str:
    if value is REQUIRED:
        return " [required]"
    if value is True:
        return " [default: on]"
    if value is None or value is False or value == ():
        return ""
    return f" [default: {','.join(map(str, value)) if isinstance(value, tuple) else value}]"
