"""A worker process's side of a session: the driver of its protocol, and the effects that the protocol asks for."""
