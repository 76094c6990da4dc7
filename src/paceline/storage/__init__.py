"""A run's directory: manifests, retention and the lock. Nothing here imports torch or NumPy."""
