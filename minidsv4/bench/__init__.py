"""`minidsv4 bench`: the whole engine's speed beside the least time that the GPU could take."""
