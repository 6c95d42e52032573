"""A table with times becomes regular numeric series."""
