"""`paceline check`: runs a script in several ways, and compares what each step did. See docs/check.md."""
