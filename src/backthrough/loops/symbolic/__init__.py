"""Run one step of a loop on stand-ins, and show that it stands for a whole run of steps."""
