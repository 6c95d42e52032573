"""These parts of the report repeat the tests and tables of Gruber and Jockisch (2020) on the user's data."""
