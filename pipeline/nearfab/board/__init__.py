"""What a host runs: the protocol, the driver, and the bundle that carries them."""
