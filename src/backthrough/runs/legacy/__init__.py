"""Runs of format 1 predict and export through this package, as version 0.1 did. Nothing here trains.

Its arithmetic is frozen: a stored model must go on giving the numbers that it gave.
"""
