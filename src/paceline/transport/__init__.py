"""Moves bytes between tasks: ZeroMQ, and shared memory on one host."""
