"""Each step is a frame: a set of events, such as the notes that sound together."""
