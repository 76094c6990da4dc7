"""Time and bytes to an accuracy on real data, between hosts that a slow link joins."""
