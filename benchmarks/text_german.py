"""Code made-up German stories whose test part says the same things in other words.

    python benchmarks/text_german.py [--encoder MODEL]

The phrases were written and labelled by a language model. No phrase of a test story occurs in training, so only
a model that knows German can carry the categories over.
"""

import argparse
import tempfile

import numpy as np
import pandas as pd

import backthrough as bt

PARTS = {"train": (300, slice(5)), "validation": (80, slice(5, 7)), "test": (200, slice(7, None))}
"""Each part has so many stories, and these of each list's phrases."""
NAMES = "Anna", "Ben", "Cem", "Dora", "Emil", "Gül", "Jörg", "Lena"
PHRASES = {
    "Hoffnung": [
        "hofft auf den ersten Preis",
        "will die Prüfung glänzend bestehen",
        "träumt von einer großen Karriere",
        "erwartet ein sehr gutes Ergebnis",
        "ist sicher, dass der Plan gelingt",
        "strebt nach der Meisterschaft",
        "möchte unbedingt gewinnen",
        "rechnet fest mit dem Sieg",
        "glaubt an baldigen Erfolg",
        "wünscht sich, alle Ziele zu erreichen",
    ],
    "Furcht": [
        "fürchtet den Tadel des Chefs",
        "hat Angst vor der Kündigung",
        "zittert vor dem Versagen",
        "macht sich Sorgen wegen der Fehler",
        "gerät in Panik",
        "bangt um die Stelle",
        "ist furchtbar nervös",
        "scheut eine Blamage",
        "ängstigt sich, zu scheitern",
        "ist tief beunruhigt",
    ],
    "Lob": [
        "wird vom Meister gelobt",
        "bekommt viel Anerkennung",
        "hört Komplimente der Kollegen",
        "wird für die Arbeit geehrt",
        "wird von allen bewundert",
        "erhält herzlichen Dank",
        "erntet lauten Beifall",
        "wird öffentlich gewürdigt",
        "nimmt Glückwünsche entgegen",
        "findet hohe Wertschätzung",
    ],
    "": [
        "trinkt einen Kaffee",
        "fährt mit dem Bus",
        "öffnet das Fenster",
        "liest die Zeitung",
        "sitzt am Schreibtisch",
        "kauft Brot",
        "gießt Blumen",
        "trägt einen grünen Mantel",
        "spült Geschirr",
        "geht über eine Brücke",
    ],
}


def stories() -> pd.DataFrame:
    rng, rows = np.random.default_rng(0), []
    for part, (count, own) in PARTS.items():
        for _ in range(count):
            kinds = rng.choice(list(PHRASES), 2, replace=False)
            said = [rng.choice(PHRASES[kind][own]) for kind in kinds]
            text = " ".join(f"{rng.choice(NAMES)} {phrase}." for phrase in said)
            rows.append({"Text": text, "Teil": part} | {kind: kind in kinds for kind in PHRASES if kind})
    return pd.DataFrame(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--encoder", default="sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2")
    frame, options = stories(), {"text": "Text", "split_column": "Teil", "cells": "gru", "quiet": True}
    with tempfile.TemporaryDirectory() as out:
        run = bt.compare_text(frame, **options, threshold="f1", encoder=parser.parse_args().encoder, out=out)
        print(run.scores.round(3).to_string(), run.verdict, sep="\n")
        print(run.predict(frame[["Text"]].tail()).round(2).to_string())


if __name__ == "__main__":
    main()
