"""Starts the tasks of a job on this machine and restarts those that die. It never imports torch."""
