"""Each reader's processor time at two sizes, and the memory that a large event log takes.

python benchmarks/formats.py
"""

import gzip
import json
import multiprocessing
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from backthrough.settings.events import EventsSettings
from backthrough.settings.sequences import SequencesSettings
from backthrough.settings.text import TextSettings
from backthrough.settings.trees import TreesSettings
from backthrough.tasks.events.corpus import Metre
from backthrough.tasks.events.midi import midi_bytes
from backthrough.tasks.events.reading import read_training
from backthrough.tasks.sequences.reading import read
from backthrough.tasks.sequences.tabular import Known
from backthrough.tasks.text.corpus import read_corpus
from backthrough.tasks.trees.reading import read_source

RNG = np.random.default_rng(0)
EVENT = (
    '<event>\n<string key="concept:name" value="activity {}"/>\n<string key="org:resource" value="user {}"/>\n'
    '<string key="lifecycle:transition" value="complete"/>\n<int key="cost" value="{}"/>\n'
    '<date key="time:timestamp" value="{}+01:00"/>\n</event>\n'
)


def times(count):
    return (np.datetime64("2020-01-01", "ms") + RNG.integers(1, 90_000, count).cumsum()).astype(str)


def xes(path, count):
    when = times(count)
    with gzip.open(path, "wt", compresslevel=1) as file:
        file.write("<log>\n")
        for first in range(0, count, 10):
            events = "".join(
                EVENT.format(at % 23, at % 101, at % 997, when[at]) for at in range(first, first + 10)
            )
            file.write(f'<trace>\n<string key="concept:name" value="case {first}"/>\n{events}</trace>\n')
        file.write("</log>\n")


def log(path, count):
    columns = {"case": np.arange(count) // 10, "event": RNG.integers(0, 23, count), "at": times(count)}
    pd.DataFrame(columns | {"updated": RNG.permutation(times(count))}).to_csv(path, index=False)


def midi(path, count):
    roll = np.eye(12, dtype=bool)[np.arange(count) * 5 % 12]
    path.write_bytes(midi_bytes(roll, range(60, 72), Metre("1/16", 120)))


def verdicts(path, count):
    rows = (
        {"text": f"text {at // 3}", "label": "abc"[at % 3], "answer": ("accept", "reject")[at % 2]}
        for at in range(count)
    )
    path.write_text("\n".join(map(json.dumps, rows)))


def segments(path, count):
    rows = np.arange(count)
    pd.DataFrame({"text": rows // 2, "label": rows % 7 + 2}).to_csv(path, index=False)


def ucr(path, count):
    np.savetxt(path, np.column_stack([np.arange(count) % 2, RNG.normal(size=(count, 100))]), "%.4g", "\t")


def arff(path, count):
    steps = "".join(f"@attribute t{at} numeric\n" for at in range(100))
    rows = np.column_stack([RNG.normal(size=(count, 100)), np.arange(count) % 2])
    np.savetxt(
        path, rows, "%.4g", ",", header=f"@relation r\n{steps}@attribute target {{0,1}}\n@data", comments=""
    )


def one_tree(opening, leaf, end=""):
    def write(path, count):
        tree = opening * count + leaf + ")" * count + end
        pd.DataFrame({"tree": [tree], "label": "a"}).to_csv(path, index=False)

    return write


def events(**options):
    return lambda path: read_training(path, EventsSettings(**options), [])


def texts(path):
    return read_corpus(path, TextSettings(text="text", labels="label"))


def sequences(path):
    return read(path, SequencesSettings(), Known())


def trees(path):
    return read_source(path, settings := TreesSettings(term="tree", label="label"), settings, labelled=True)


FORMATS = {
    "XES, events": ("log.xes.gz", xes, events(), 1_000_000),
    "A log with two times, rows": ("log.csv", log, events(id="case", event="event"), 500_000),
    "MIDI, notes": ("tune.mid", midi, events(), 190_000),
    "Prodigy, rows": ("rows.jsonl", verdicts, texts, 60_000),
    "MAXQDA, rows": ("rows.csv", segments, texts, 100_000),
    "UCR table, sequences": ("a_TRAIN.tsv", ucr, sequences, 20_000),
    "ARFF, sequences": ("a.arff", arff, sequences, 20_000),
    "Tuples, depth": ("trees.csv", one_tree("('f', 'x', ", "'y'"), trees, 90_000),
    "Newick, depth": ("trees.csv", one_tree("(x:0.1,", "y:0.2", ";"), trees, 90_000),
    "S-expressions, depth": ("trees.csv", one_tree("(f x ", "y"), trees, 90_000),
}


def measure(name):
    file, write, load, count = FORMATS[name]
    seconds = []
    with tempfile.TemporaryDirectory() as folder:
        for size in (count // 100, count // 10, count):  # The first pays for the imports.
            write(path := Path(folder, file), size)
            start = time.process_time()
            load(path)
            seconds.append(time.process_time() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return f"{name:28}{count:>10,}{seconds[1]:8.2f} s{seconds[2]:8.2f} s{seconds[2] / seconds[1]:7.1f}{peak:8.0f} MB"


if __name__ == "__main__":
    print(f"{'':28}{'size':>10}{'a tenth':>10}{'whole':>10}{'ratio':>7}{'peak':>11}")
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for line in pool.imap(measure, [name for name in FORMATS if name.startswith((*sys.argv[1:],) or "")]):
            print(line, flush=True)
