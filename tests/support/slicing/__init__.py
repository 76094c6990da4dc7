"""Models whose result depends on how a batch is cut, and what plain PyTorch makes of them slice by slice."""
