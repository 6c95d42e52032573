"""Write a stream as plain C."""
