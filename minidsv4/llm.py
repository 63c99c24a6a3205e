"""The engine as a Python object, for offline use."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from pydantic import ValidationError

from minidsv4.configs.hub import BUNDLED
from minidsv4.configs.options import EngineOptions
from minidsv4.configs.sampling import SamplingParams
from minidsv4.engine.engine import Engine
from minidsv4.engine.sampling.grammar_client import Grammars
from minidsv4.errors import RequestError, StartupError, one_line
from minidsv4.text.output_processor import Completion, OutputProcessor
from minidsv4.text.tokenizer import Prompt, Tokenizer, as_prompt_list


class LLM:
    """A model that generates in the caller's process. It is not thread-safe.

    `options` are the engine flags of `minidsv4 serve`, spelled with underscores.
    """

    def __init__(self, model: str = BUNDLED, **options: Any) -> None:
        try:
            engine_options = EngineOptions(model=str(model), **options)
        except ValidationError as error:
            raise StartupError(one_line(error)) from None
        self.tokenizer = Tokenizer(engine_options)
        self.engine = Engine(engine_options)
        self._grammars = Grammars(self.tokenizer.folder, self.engine.config)
        self._request_ids = itertools.count()
        self._needs_reset = False

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
    ) -> list[Completion]:
        """Continue one prompt or many, each a text or token ids.

        `params` is one `SamplingParams` for all prompts, or one for each. The result is a flat list
        with `n` completions for each prompt, in the order of the prompts.
        """
        prompt_list = as_prompt_list(prompts)
        params_list = _params_for_each_prompt(params, len(prompt_list))
        grad_enabled = torch.is_grad_enabled()
        try:
            self._reset_if_needed()  # A second interrupt may have cut the previous reset short.
            self._needs_reset = True
            completions = self._generate(prompt_list, params_list)
            self._needs_reset = False
            return completions
        except RequestError:
            # This is raised between the engine's calls, so the prefix cache can stay.
            for request_id in list(self.engine.requests):
                self.engine.abort(request_id)
            self._needs_reset = False
            raise
        finally:
            # An interrupt can land anywhere, even inside `torch.no_grad`'s own entry and exit.
            torch.set_grad_enabled(grad_enabled)
            self._reset_if_needed()

    def _reset_if_needed(self) -> None:
        if self._needs_reset:
            self.engine.reset()
            self._needs_reset = False

    def _generate(
        self, prompts: list[Prompt], params_list: Sequence[SamplingParams]
    ) -> list[Completion]:
        processors: dict[int, OutputProcessor] = {}  # by request id
        grammar_process = None
        for prompt, params in zip(prompts, params_list, strict=True):
            token_ids = self.tokenizer.encode_prompt(prompt, self.engine.limits.max_model_len)
            for choice in range(params.n):
                matcher = None
                if params.grammar is not None:
                    grammar_process = grammar_process or self._grammars.start_worker()
                    grammar_process.compile(params.grammar)
                    matcher = grammar_process.matcher(params.grammar)
                request_id = next(self._request_ids)
                processors[request_id] = OutputProcessor(self.tokenizer, token_ids, params)
                self.engine.add(request_id, token_ids, params, choice, matcher)
        while self.engine.busy:
            for output in self.engine.step():
                finished = processors[output.request_id].process(output)
                if finished:
                    self.engine.abort(output.request_id)
        return [processor.take_delta() for processor in processors.values()]


def _params_for_each_prompt(
    params: SamplingParams | Sequence[SamplingParams] | None, num_prompts: int
) -> Sequence[SamplingParams]:
    if params is None:
        params = SamplingParams()
    if isinstance(params, SamplingParams):
        return [params] * num_prompts
    if len(params) != num_prompts:
        raise RequestError(
            f"{num_prompts} prompts need one SamplingParams or as many, not {len(params)}"
        )
    return params
