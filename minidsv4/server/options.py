"""The options of the HTTP front end, and the format of the log."""

import logging
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from minidsv4.engine.sampling.grammar_client import COMPILE_SECONDS


class ServerOptions(BaseModel):
    """Each field is a flag of `serve`, and its description is the help text."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    host: str = Field(
        "127.0.0.1", description="the address to listen on; also read from MINIDSV4_HOST"
    )
    port: int = Field(8000, ge=0, le=65535, description="0 picks a free one")
    api_key: list[Annotated[str, Field(min_length=1)]] | None = Field(
        None, repr=False, description="require one of these keys; also read from MINIDSV4_API_KEY"
    )
    served_model_name: str | None = Field(
        None, description="the name that clients use, in place of MODEL"
    )
    strict_requests: bool = Field(False, description="refuse every request field that is unknown")
    max_open_requests: int = Field(
        2048, ge=1, description="answer 429 while this many answers run or wait"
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
