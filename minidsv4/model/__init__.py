"""One file for each architecture, their shared parts, and checkpoint loading."""
