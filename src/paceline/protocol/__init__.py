"""The coordinator as a pure state machine, and its messages. No torch, no I/O, no clock."""
