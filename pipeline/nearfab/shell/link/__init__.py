"""The serial link between a host and the core: the device's side of docs/protocol.md."""
