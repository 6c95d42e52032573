"""The sentences, the advice and the figures all come from the same rises."""

import math
from collections.abc import Iterator, Mapping

import pandas as pd

from backthrough.figures import Figure, Intervals, Lines, Section
from backthrough.uses.measure import NOTABLE, STEEP, History, Rise, Use
from backthrough.wording import Sentence, counted, span

INPUTS, HISTORY = "uses-inputs", "uses-history"
MOST_NAMED = 3
VAGUE = 0.25  # An interval that ends above this rules out too little to be quoted.
STILL_GAINING = 0.03  # The oldest quarter of a window must be worth this much for a longer one to be advised.
WORTH_SHORTENING = 0.6  # This share of the window, or less, must be enough.
CLOCK_UNITS = "s", "min", "h", "d"


def findings(use: Use) -> list[str]:
    """Say which inputs the model uses, and how much history."""
    rises = [*use.inputs.values(), *use.history.rises.values()]
    if all(math.isnan(rise.low) for rise in rises):
        return [f"There is too little validation data to tell what {use.model} uses."]
    told = (_inputs(use), INPUTS), (_history(use), HISTORY)
    return [*(Sentence(text, figure) for text, figure in told if text), *filter(None, [use.sample.caveat])]


def window_advice(use: Use) -> tuple[int, str]:
    """Say by how many steps `--lookback` should change, and why."""
    sample, rises = use.sample, use.history.rises
    if not sample.lookbacks:
        return 0, ""
    window = sample.window

    def flag(steps: int) -> str:
        timed = sample.unit in CLOCK_UNITS
        return f"`--lookback {f'{steps * sample.step:.10g}{sample.unit}' if timed else steps}`"

    # Too few cases show no use either, so a large one must have been ruled out.
    doubted = max((kept for kept, rise in rises.items() if rise.shown or not rise.high < STEEP), default=0)
    enough = min((kept for kept in rises if kept > doubted), default=window)
    # One more step is left, as a cell reads the change from the step before.
    if (shorter := max(enough + 1, sample.lookbacks[0])) <= WORTH_SHORTENING * window:
        little = f"{use.model} gains little or nothing from history beyond {_span(use, enough)}"
        return shorter - window, Sentence(f"{little}, so try {flag(shorter)}, which trains faster.", HISTORY)
    most, beyond = math.ceil(0.75 * window), rises[window].value if window in rises else 0
    if most in rises and rises[most].shown and rises[most].value - beyond >= STILL_GAINING:
        oldest = f"{use.model} uses the oldest quarter of its window"
        return window, Sentence(f"{oldest}, so try {flag(2 * window)}.", HISTORY)
    return 0, ""


def section(use: Use, others: Mapping[str, History]) -> Section:
    """Draw what the model uses, beside the history that `others` do."""
    how = (
        "If the error rises when some of the data is scrambled, the model uses that data. A use is named if it is at "
        f"least {NOTABLE:.0%} and its interval is above 0. This is {use.model} as it was judged, on a sample of the "
        "validation data."
    )
    return Section(title=f"What {use.model} uses", paragraphs=[how], figures=[*_figures(use, others)])


def _figures(use: Use, others: Mapping[str, History]) -> Iterator[Figure]:
    sample, title = use.sample, "Rise (%)"
    if use.inputs:
        table = _table(use.inputs, "input").assign(model=use.model)
        table["lag"] = table["input"].map({use.named[0]: use.lag * sample.step} if use.lag else {})
        table["moves_with"] = table["input"].map(use.twins)
        yield Intervals(
            name=INPUTS,
            title=f"The validation {sample.error_name} with one input scrambled",
            note="A filled dot is an input that the model was shown to use, and whiskers are 95% intervals. A model "
            "that is fitted without the input will lose less, above all if another moves with it.",
            data=table,
            x="rise",
            y="input",
            by="model",
            filled="shown",
            reference=0,
            x_title=title,
        )
    if use.history.rises:
        every = {use.model: use.history, **others}
        data = pd.concat([_table(each.rises, "kept").assign(model=name) for name, each in every.items()])
        yield Lines(
            name=HISTORY,
            title=f"The validation {sample.error_name} with older history scrambled",
            note="A ring marks a point beyond which the model was shown to use history, and bands are 95% "
            "intervals. It looks back to the first point after its last ring.",
            data=data.assign(kept=data["kept"] * sample.step),
            x="kept",
            y="rise",
            by="model",
            low="low",
            high="high",
            ringed="shown",
            log_x=sample.length > sample.window,
            reference=0,
            x_title=f"History left as it was ({sample.unit})",
            y_title=title,
        )


def _table(rises: Mapping[str, Rise] | Mapping[int, Rise], key: str) -> pd.DataFrame:
    rows = [(name, *(100 * each for each in rise), rise.shown) for name, rise in rises.items()]
    return pd.DataFrame(rows, columns=[key, "rise", "low", "high", "shown"])


def _inputs(use: Use) -> str:
    if not use.inputs:
        return ""
    shown, model = [name for name, rise in use.inputs.items() if rise.shown], use.model
    lags = {use.named[0]: f", above all {_span(use, use.lag)} before the last step"} if use.lag else {}
    if shown:
        first, *others = shown[:MOST_NAMED]
        text = f"{model} relies on {first}{lags.get(first, '')}: with that scrambled, {_rises(use, use.inputs[first])}."
        if others:
            sized = (f"{name} ({_percent(use.inputs[name].value)}{lags.get(name, '')})" for name in others)
            text += f" It also uses {' and '.join(sized)}{', among others' * (len(shown) > MOST_NAMED)}."
    else:
        which = "any one input" if len(use.inputs) > 1 else next(iter(use.inputs))
        text = f"{model} was not shown to depend on {which}."
    unsure = [name for name, rise in use.inputs.items() if not rise.shown and rise.value >= STEEP]
    if unsure:
        more = f" and {counted(len(unsure) - 1, 'more input')}" * (len(unsure) > 1)
        size = _percent(use.inputs[unsure[0]].value)
        text += f" It may use {unsure[0]} ({size}){more}, but that could be chance."
    elif 0 < len(shown) < len(use.inputs) and len(shown) <= MOST_NAMED:
        text += " No other input was shown to help."
    if twinned := next((name for name in shown[:MOST_NAMED] if name in use.twins), None):
        text += f" As {twinned} moves with {use.twins[twinned]}, one might do for both."
    return text


def _history(use: Use) -> str:
    rises, needed, reach = use.history.rises, use.history.needed, use.history.reach
    if not rises:
        return ""
    model = use.model
    if use.history.most < reach:
        model += f" draws mostly on the last {_span(use, use.history.most)}, but"
    further = f"{model} looks back more than {_span(use, needed)}"
    if reach == needed + 1 == use.history.length:
        return (
            f"{model} looks back to its oldest step: with that alone scrambled, {_rises(use, rises[needed])}."
        )
    if reach not in rises:
        return f"{further}: with older history scrambled, {_rises(use, rises[needed])}."
    # Where the cases are few, the upper end tells the reader how much may have been missed.
    high = rises[reach].high
    looks = further if reach > needed + 1 else f"{model} looks back {_span(use, reach)}"
    if not high < VAGUE:
        whether = (
            f"It takes more validation data to tell whether {use.model} looks beyond {_span(use, reach)}."
        )
        return f"{looks}. {whether}" if needed else whether
    adds = f"is worth {_percent(high)} of its error at most" if high >= NOTABLE else "adds nothing"
    beyond = f"beyond {_span(use, reach)} {adds}."
    return f"{looks}. History {beyond}" if needed else f"For {model}, history {beyond}"


def _rises(use: Use, rise: Rise) -> str:
    ends = f"95% interval {_percent(rise.low)} to {_percent(rise.high)}"
    return f"its validation {use.sample.error_name} rises by {_percent(rise.value)} ({ends})"


def _percent(share: float) -> str:
    return f"{share:,.0%}" if share >= 0.095 else f"{share:.1%}"


def _span(use: Use, steps: int) -> str:
    return span(steps * use.sample.step, use.sample.unit)
