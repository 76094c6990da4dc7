"""Embedding tables whose memory follows the rows that were touched."""
