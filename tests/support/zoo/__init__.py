"""Unusual layers, utilities, optimizers and architectures, each trained with a Session and in plain PyTorch."""
