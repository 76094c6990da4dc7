"""Tensors and optimizers: naming, placing, packing and combining them. No I/O."""
