"""What a release has promised: its names, and the folders that it wrote. Only public names are used here."""
