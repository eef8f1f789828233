"""The weight store: what feeds a shared engine its program from flash and SDRAM."""
