"""A seeded simulator: model workers and servers speak the real messages to the real state machine.

    PYTHONPATH=tests python -m simulator --schedules 10000   # the soak
    PYTHONPATH=tests python -m simulator --seed 17           # one schedule, with its trace

The models follow `paceline.session`, `paceline.strategies` and `paceline.server`. When those change what
they send, change the model too.
"""
