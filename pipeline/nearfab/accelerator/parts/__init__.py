"""Gateware that both accelerators are built from."""
