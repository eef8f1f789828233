"""Simulation of a core, of a whole board, and of what was built."""
