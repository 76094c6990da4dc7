"""The process around the state machine, and the ways to reach it. It never imports torch."""
