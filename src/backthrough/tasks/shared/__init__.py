"""Tasks are built from these parts, none of which knows any one task."""
