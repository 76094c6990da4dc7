"""Makes, checks and ends every process group, and sums gradients over them."""
