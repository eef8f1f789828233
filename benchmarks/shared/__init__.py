"""The shared engine."""
