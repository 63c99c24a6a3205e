"""Makes a small V4.1 checkpoint that tells stories. The server never imports this."""
