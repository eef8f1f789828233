"""One file for each stage, and the gates that they share."""
