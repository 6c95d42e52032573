"""Kernels compute what the user's own step computes, or they do not run. They show that before their first use.

`sequences` and `trees` cut a small case from a call's own tensors, `plain` runs the user's code on it, `ways` runs
the kernels, `judging` compares the two, and `outcomes` remembers the result.
"""
