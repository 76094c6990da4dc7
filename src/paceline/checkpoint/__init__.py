"""Writes and reads the files of one checkpoint."""
