"""The options of the HTTP front end, and the format of the log."""

import json
import logging
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from minidsv4.engine.sampling.grammar_client import COMPILE_SECONDS


def _parse_json_text(value: Any) -> Any:
    """vLLM's flags take lists and objects as JSON."""
    is_json = isinstance(value, str) and value.lstrip().startswith(("[", "{"))
    return json.loads(value) if is_json else value


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Item = TypeVar("Item")
OneOrMore = Annotated[list[Item], BeforeValidator(_as_list)]
JsonObject = Annotated[dict[str, Any], BeforeValidator(_parse_json_text)]
Origins = Annotated[OneOrMore[str], BeforeValidator(_parse_json_text)]


class ServerOptions(BaseModel):
    """Each field is a flag of `serve`, and its description is the help text."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    host: str = Field(
        "127.0.0.1", description="the address to listen on; also read from MINIDSV4_HOST"
    )
    port: int = Field(8000, ge=0, le=65535, description="0 picks a free one")
    api_key: OneOrMore[Annotated[str, Field(min_length=1)]] | None = Field(
        None,
        min_length=1,
        repr=False,
        description="require one of these keys; also read from MINIDSV4_API_KEY",
    )
    served_model_name: OneOrMore[str] | None = Field(
        None, description="the names that clients use, in place of MODEL; responses have the first"
    )
    allowed_origins: Origins | None = Field(
        None, description="the origin whose web pages may call the server, or a JSON list, or *"
    )
    generation_config: str = Field(
        "auto",
        description="where sampling defaults come from: the model's generation_config.json (auto), "
        "that of a folder, or nowhere (vllm)",
    )
    override_generation_config: JsonObject | None = Field(
        None, description="sampling defaults as a JSON object, which win over the file's"
    )
    access_log: bool = Field(True, description="log one line for each request")
    strict_requests: bool = Field(False, description="refuse every request field that is unknown")
    max_open_requests: int = Field(
        4096,  # twice what one request may ask for, so that none fills the queue alone
        ge=1,
        description="answer 429 while this many answers run or wait",
    )
    shutdown_timeout: float = Field(
        30, ge=0, description="seconds that open requests get after SIGTERM"
    )
    step_timeout: float = Field(
        300, ge=2, description="seconds of silence after which the engine counts as hung"
    )
    send_timeout: float = Field(
        60, gt=0, le=1e6, description="seconds after which a client that does not read is dropped"
    )
    receive_timeout: float = Field(
        30, gt=0, le=1e6, description="seconds after which a request that stalls is dropped"
    )
    grammar_timeout: float = Field(
        COMPILE_SECONDS, ge=0.01, le=1e6, description="CPU seconds for compiling one grammar"
    )


def configure_logging() -> None:
    """The front end and the engine's processes all call this, so that their lines look alike."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("minidsv4").setLevel(logging.INFO)
