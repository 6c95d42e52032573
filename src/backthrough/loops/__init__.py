"""Compile the `for` loops of a user's code as they were written. docs/loops.md gives the argument for soundness."""
