"""Gateware between a parallel (DVP) image sensor and the core."""
