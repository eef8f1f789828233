"""The streaming accelerator: an engine for each layer, with its weights on the chip."""
