"""Both halves of the protocol between tasks and their coordinator. Nothing here uses torch, I/O or a clock."""
