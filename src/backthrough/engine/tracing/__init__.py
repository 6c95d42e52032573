"""Tracing turns a Python step into a graph, or says why it cannot."""
