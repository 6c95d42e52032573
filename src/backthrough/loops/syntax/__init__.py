"""Find the source of a function, and rewrite it so that its loops and calls pass through this package."""
