"""What a network costs on a chip, and its Verilog. Other packages use `planner` and `plan`."""
