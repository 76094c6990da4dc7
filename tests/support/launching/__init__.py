"""What the tests of the launchers share."""
