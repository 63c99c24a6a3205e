"""A minimal reference inference server for DeepSeek-V4-style models.

The names here are the public interface, with the command line and the HTTP routes. Every
submodule is internal.
"""

from typing import TYPE_CHECKING, Any

from minidsv4.configs.sampling import SamplingParams
from minidsv4.engine.outputs import Logprobs
from minidsv4.errors import RequestError, StartupError
from minidsv4.text.output_processor import Completion

if TYPE_CHECKING:
    from minidsv4.llm import LLM
    from minidsv4.reference.api import ReferenceModel

__all__ = [
    "LLM",
    "Completion",
    "Logprobs",
    "ReferenceModel",
    "RequestError",
    "SamplingParams",
    "StartupError",
]


def __getattr__(name: str) -> Any:
    # These two are imported only when asked for, since the server's front end runs without torch.
    if name == "LLM":
        from minidsv4.llm import LLM

        return LLM
    if name == "ReferenceModel":
        from minidsv4.reference.api import ReferenceModel

        return ReferenceModel
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
