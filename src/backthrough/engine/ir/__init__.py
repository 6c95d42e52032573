"""A step as a graph, with its derivative. Nothing here knows of a device."""
