"""One HTML page about a run, from what its directory holds. It never imports torch."""
