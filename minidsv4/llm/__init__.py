"""The engine as a Python object, for offline use.

`api` has `LLM`. It turns a call's arguments into `answers`, and a `call` runs those on an engine:
the `local` one in this process, or with tensor parallelism a `remote` one in further processes.
"""

from minidsv4.llm.api import LLM

__all__ = ["LLM"]
