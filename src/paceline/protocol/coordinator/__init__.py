"""The coordinator's half of the protocol: a state machine, which starts at `machine.Machine.handle`."""
