"""The shared engine's gateware."""
