"""One training step: loading its batch, computing its gradient, and the transaction that makes it an update."""
