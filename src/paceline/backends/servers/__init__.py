"""Parameter servers hold the weights and run the optimizer."""
