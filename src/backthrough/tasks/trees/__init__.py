"""This task predicts classes or numbers for trees and terms, at their roots or at every node."""

from backthrough.tasks.trees.task import TreesTask

__all__ = ["TreesTask"]
