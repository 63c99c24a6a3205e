"""The engine as a Python object, for offline use."""

import itertools
from collections.abc import Sequence
from typing import Any

from pydantic import ValidationError

from minidsv4.configs.hub import BUNDLED
from minidsv4.configs.options import EngineOptions
from minidsv4.configs.sampling import SamplingParams
from minidsv4.engine.engine import Engine
from minidsv4.errors import RequestError, StartupError, one_line
from minidsv4.text.tokenizer import Prompt, Tokenizer, listed
from minidsv4.text.transcript import Completion, Transcript


class LLM:
    """`options` are the engine flags of `minidsv4 serve`, spelled with underscores. Not thread-safe."""

    def __init__(self, model: str = BUNDLED, **options: Any) -> None:
        try:
            settings = EngineOptions(model=str(model), **options)
        except ValidationError as error:
            raise StartupError(one_line(error)) from None
        self.tokenizer = Tokenizer(settings)
        self.engine = Engine(settings)
        self._ids = itertools.count()

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
    ) -> list[Completion]:
        """Continue one prompt or many, each a text or token ids. Gives `n` completions for each, in order."""
        batch, params = listed(prompts), SamplingParams() if params is None else params
        each = [params] * len(batch) if isinstance(params, SamplingParams) else params
        if len(each) != len(batch):
            raise RequestError(
                f"{len(batch)} prompts need one SamplingParams or as many, not {len(each)}"
            )
        transcripts: dict[int, Transcript] = {}
        try:
            for prompt, own in zip(batch, each, strict=True):
                tokens = self.tokenizer.tokens_of(prompt, self.engine.limits.max_model_len)
                for choice, request_id in zip(range(own.n), self._ids, strict=False):
                    transcripts[request_id] = Transcript(self.tokenizer, tokens, own)
                    self.engine.add(request_id, tokens, own, choice)
            while self.engine.busy:
                for output in self.engine.step():
                    if transcripts[output.request_id].add(output):
                        self.engine.abort(output.request_id)
        finally:
            for request_id in transcripts:
                self.engine.abort(request_id)
        return [transcript.take() for transcript in transcripts.values()]
