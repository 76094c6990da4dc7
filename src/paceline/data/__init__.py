"""Reads the user's data, and cuts it into slices."""
