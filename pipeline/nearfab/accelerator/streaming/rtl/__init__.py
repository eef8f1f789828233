"""An Amaranth component for each of a plan's nodes."""
