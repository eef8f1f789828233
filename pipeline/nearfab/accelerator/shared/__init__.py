"""The shared accelerator: one array of multipliers runs a program, layer after layer."""
