"""The serving benchmark: conversations that arrive over time, sent over HTTP at several loads."""
