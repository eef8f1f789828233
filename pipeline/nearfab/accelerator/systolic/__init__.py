"""One row of multipliers that runs a chain of dense layers, a value in each cycle."""
