"""Cuts an unchanged model across workers: into stages, split layers and shards."""
