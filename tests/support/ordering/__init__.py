"""Samplers and streams, and a job that counts how often it has trained on each example."""
