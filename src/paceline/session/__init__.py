"""What a script talks to: the session, and the parts that it is made of."""
