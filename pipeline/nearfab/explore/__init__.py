"""Many runs side by side: sweeps of accuracy against speed, and comparisons."""
