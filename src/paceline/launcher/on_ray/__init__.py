"""A site on an existing Ray cluster. Each task is still a process of its own, which an actor starts and watches."""
