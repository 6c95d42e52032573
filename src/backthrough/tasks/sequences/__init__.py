"""A class or a number is given to each sequence, or to each of its steps."""

from backthrough.tasks.sequences.task import SequencesTask

__all__ = ["SequencesTask"]
