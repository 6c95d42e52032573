"""A file of any supported kind becomes its cells, header and rows of data."""
