"""The worker's half of the protocol. It alone sends a worker's requests, and handles eviction and retry.

Start at `protocol.WorkerProtocol`. `ports` says how it reaches the world without doing I/O itself.
"""
