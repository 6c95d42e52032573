"""This task predicts what comes next: one event in a log (`logs/`), or a set of them in a piano roll (`frames/`)."""

from backthrough.tasks.events.task import EventsTask

__all__ = ["EventsTask"]
