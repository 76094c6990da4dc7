"""Training programs that tests run in workers, beside their plain PyTorch counterparts."""
