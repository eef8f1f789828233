"""Yosys, nextpnr and the loaders, and what differs between FPGA families."""
