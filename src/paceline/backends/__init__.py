"""Backends move gradients, and their model states know where the weights live. A strategy builds one."""
