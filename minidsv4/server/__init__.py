"""The HTTP front end, and the process in which it runs the engine."""
