"""Cases that run under Paceline and in plain PyTorch, and must come out the same."""
