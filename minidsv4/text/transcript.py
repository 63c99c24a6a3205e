"""One answer as it grows. Tokens are taken one at a time, so it ends alike however many a step accepted."""

import codecs
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from minidsv4.configs.sampling import SamplingParams
from minidsv4.engine.request import FinishReason, Logprobs, Output
from minidsv4.errors import RequestError
from minidsv4.text.tokenizer import Tokenizer


@dataclass
class Completion:
    """An answer. `token_ids` includes the token that stopped it; `text` ends before the stop."""

    prompt_token_ids: list[int]
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)  # one for each token, if asked for
    prompt_logprobs: list[Logprobs] = field(default_factory=list)  # from `prompt_logprobs_from` on
    finish_reason: FinishReason | None = None
    cached_tokens: int = 0


class Reader(Protocol):
    def read(self, text: str, tokens: int) -> bool:
        """Take the next text, which stands for so many tokens. True if the answer ends here."""


class StopStrings:
    """Lets text through up to the first stop string, and holds back what may yet become one."""

    def __init__(self, stops: list[str]) -> None:
        self.stops, self.initials = stops, {stop[0] for stop in stops}
        self.passed: list[str] = []
        self.held = ""

    def read(self, text: str, tokens: int) -> bool:
        if not self.held and self.initials.isdisjoint(text):
            self.passed.append(text)
            return False
        text = self.held + text
        if found := [(at + len(stop), at) for stop in self.stops if (at := text.find(stop)) >= 0]:
            self.passed.append(text[: min(found)[1]])  # the first to end, wherever the tokens split
            self.held = ""
            return True
        starts = (at for at in range(len(text)) if text[at] in self.initials)
        cut = next(
            (at for at in starts if any(stop.startswith(text[at:]) for stop in self.stops)),
            len(text),
        )
        self.passed.append(text[:cut])
        self.held = text[cut:]
        return False

    def take(self, last: bool) -> str:
        text, self.passed = "".join(self.passed), []
        return text + self.held if last else text


class Transcript:
    """A `reader` takes over the text and the stop strings. Special tokens have no text unless `shown` spells them."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: list[int],
        params: SamplingParams,
        reader: Reader | None = None,
        shown: Mapping[int, bytes] | None = None,
    ) -> None:
        if params.stop:
            tokenizer.require("stop")
        self.tokenizer, self.prompt, self.shown = tokenizer, prompt, shown or {}
        self.stops = StopStrings(params.stop)
        self.reader = reader or self.stops
        self.utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self.fresh = Completion(prompt)  # since the last `take`
        self.length = self.cached_tokens = 0
        self.finish_reason: FinishReason | None = None

    def add(self, output: Output) -> bool:
        """True once the answer has ended. The engine knows no stop strings, so the caller then aborts the request."""
        if output.error:
            raise RequestError(output.error)
        kept, stopped = 0, False
        for kept, token in enumerate(output.tokens, 1):
            piece = self.shown.get(token) or self.tokenizer.piece(token)
            if kept == len(output.tokens) and output.finish_reason == "stop":
                piece = b""
            elif token in self.tokenizer.special and token not in self.shown:
                piece, stopped = b"", self.tokenizer.special[token] in self.stops.stops
            if self.reader.read(self.utf8.decode(piece), 1):
                stopped = True
                self.utf8.reset()
            if stopped:
                break
        self.finish_reason = "stop" if stopped else output.finish_reason
        if (
            self.finish_reason
            and (rest := self.utf8.decode(b"", final=True))
            and self.reader.read(rest, 0)
        ):
            self.finish_reason = "stop"
        self.length, self.cached_tokens = self.length + kept, output.cached_tokens
        self.fresh.token_ids += output.tokens[:kept]
        self.fresh.logprobs += output.logprobs[:kept]
        self.fresh.prompt_logprobs += output.prompt_logprobs
        return self.finish_reason is not None

    def take(self) -> Completion:
        """What was added since the last call."""
        part, self.fresh = self.fresh, Completion(self.prompt)
        part.text = self.stops.take(last=self.finish_reason is not None)
        part.finish_reason, part.cached_tokens = self.finish_reason, self.cached_tokens
        return part
