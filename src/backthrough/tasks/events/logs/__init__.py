"""Each step is one event, and a marker ends each case."""
