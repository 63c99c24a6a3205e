"""DSpark: the drafter, and the choice of how many of its proposals to verify."""
