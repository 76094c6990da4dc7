"""`Session`, the object that a script talks to, and the runtime that it assembles from the layers below."""
