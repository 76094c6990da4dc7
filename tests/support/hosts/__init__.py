"""Jobs on several hosts, and the scripts that they run."""
