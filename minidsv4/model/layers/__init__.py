"""The named operations of the forward passes. Those that overlap on a GPU arrange it themselves."""
