"""Collectives among workers, on private process groups."""
