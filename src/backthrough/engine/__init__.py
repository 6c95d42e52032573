"""The engine traces a step, derives its backward step, and has a backend compile and launch both."""
