"""The gateware around the core, and the build of a whole board design."""
