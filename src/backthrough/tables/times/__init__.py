"""This package finds and reads the time of each row, and the grid that the times lie on."""
