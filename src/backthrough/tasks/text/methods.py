"""This module words the text task's part of the methods paragraph."""

from backthrough.settings.text import TextSettings
from backthrough.stats.wording import listed
from backthrough.tasks.shared.thresholds import Rule
from backthrough.tasks.text.corpus import Corpus
from backthrough.tasks.text.encoder import Encoder
from backthrough.tasks.text.network import PACES
from backthrough.tasks.text.raters import describe_truth
from backthrough.wording import counted


def describe_methods(
    corpus: Corpus,
    division: str,
    settings: TextSettings,
    rule: Rule,
    encoder: Encoder | None,
    blend: str,
) -> str:
    direction = "both directions" if settings.bidirectional else "one direction"
    return (
        f"{_data(corpus, settings)} {division} {_inputs(settings, encoder)} A recurrent layer read up to "
        f"{settings.max_tokens:,} tokens in {direction}, followed by {settings.pooling} pooling and a logistic output "
        f"for each category. {_decisions(rule)}"
        f"{blend} Scores are means over categories, with {'groups' if corpus.grouped else 'texts'} as blocks."
    )


def _data(corpus: Corpus, settings: TextSettings) -> str:
    categories = counted(len(corpus.categories), "category", "categories")
    opening = f"The data was {counted(len(corpus.texts), 'text')} in {categories}"
    if corpus.ratings is None:
        return f"{opening}."
    learned = (
        ""
        if settings.truth in ("any", "all")
        else " The models learned the share of raters who gave each code."
    )
    return (
        f"{opening}, coded by {len(corpus.ratings.names)} raters. {describe_truth(settings.truth)}.{learned}"
    )


def _inputs(settings: TextSettings, encoder: Encoder | None) -> str:
    if encoder:
        layers = listed([*map(str, encoder.layers)])
        return (
            f"Tokens were read through the frozen encoder {encoder}, as a learned mix of its layers {layers}, which "
            f"a linear map narrowed. The mix, the map and the output layer had {PACES['mix']:g}, "
            f"{PACES['narrow']:g} and {PACES['head']:g} times the learning rate."
        )
    if settings.vectors is None:
        return "Embeddings were learned from the training texts."
    return f"Embeddings {'were fixed at those of' if settings.freeze_vectors else 'started from'} {settings.vectors}."


def _decisions(rule: Rule) -> str:
    if not isinstance(rule.threshold, str):
        return f"A code needed a probability above {rule.threshold:g}."
    if rule.choice == "one" and rule.threshold == "f1":
        return "The likeliest class was chosen."
    aim = "the best F1" if rule.threshold == "f1" else "as many codes as were given"
    for name in ("sensitivity", "specificity"):
        aim = f"a {name} of {share:g}" if (share := getattr(rule, name)) else aim
    return f"Each category's threshold was set for {aim} on validation data."
