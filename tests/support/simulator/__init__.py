"""A seeded simulator: the real worker protocol and the real coordinator, with faults at any point between them.

    PYTHONPATH=tests/support python -m simulator --schedules 10000   # the soak
    PYTHONPATH=tests/support python -m simulator --seed 17           # one schedule, with its trace

What is modelled is the world around the protocol: scripts, tensors, storage, servers and the network.
"""
