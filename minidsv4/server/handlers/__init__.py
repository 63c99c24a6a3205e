"""One module for each route: from a validated request to prompts, and from outputs to JSON."""
