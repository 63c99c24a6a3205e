"""`LLM`: its methods, and how it recovers when one of them is interrupted."""

import contextlib
import gc
import os
import sys
import weakref
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from functools import cached_property
from typing import Any, Self, TypeVar

import torch
from pydantic import ValidationError
from tqdm.auto import tqdm

from minidsv4.configs.files import checked_config
from minidsv4.configs.hub import BUNDLED
from minidsv4.configs.options import EngineOptions
from minidsv4.configs.sampling import SamplingParams
from minidsv4.engine.engine import Engine
from minidsv4.engine.startup.loading import Weights
from minidsv4.errors import RequestError, StartupError, one_line
from minidsv4.llm.answers import Answer, PromptGroup
from minidsv4.llm.call import AnyEngine, Call
from minidsv4.llm.chat import Conversation, JsonObject, as_conversation_list, chat_group
from minidsv4.llm.local import LocalEngine
from minidsv4.llm.remote import RankConnection, RemoteEngine
from minidsv4.llm.weights import WeightsArgument, read_weights
from minidsv4.text.chat_format import ChatFormat
from minidsv4.text.output_processor import Completion, OutputProcessor
from minidsv4.text.tokenizer import Prompt, Tokenizer, as_prompt_list

Params = SamplingParams | Sequence[SamplingParams] | None
Stream = Generator[tuple[int, Completion], None, None]
Result = TypeVar("Result")


class LLM:
    """A model for offline use. It is not thread-safe.

    `options` are the engine flags of `minidsv4 serve`, spelled with underscores. With
    `tensor_parallel_size`, it starts a process for each rank, unless torchrun has done so.
    """

    def __init__(self, model: str = BUNDLED, **options: Any) -> None:
        try:
            self._options = EngineOptions(model=str(model), **options).pinned()
        except ValidationError as error:
            raise StartupError(one_line(error)) from None
        self.tokenizer = Tokenizer(self._options)
        self._config = checked_config(self._options)  # A fault is reported before ranks start.
        self._next_request_id = 0
        self._open_call: Call | None = None  # the one whose requests the engine may hold
        self._needs_reset = False
        self._unfinished_load: Weights | None = None

        self._resources = contextlib.ExitStack()
        weakref.finalize(self, self._resources.close)
        self._engine_unless_closed: AnyEngine | None = None
        try:
            self._engine_unless_closed = self._start_engine()
        except BaseException:
            self._resources.close()
            raise

    def generate(
        self, prompts: Prompt | Sequence[Prompt], params: Params = None, *, use_tqdm: bool = False
    ) -> list[Completion]:
        """Continue one prompt or many, each a text or token ids.

        `params` is one `SamplingParams` for all prompts, or one for each. The result is a flat list
        with `n` completions for each prompt, in the order of the prompts.
        """
        return self._complete(self._text_groups(prompts, params), use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        params: Params = None,
        *,
        tools: Sequence[JsonObject] | None = None,
        chat_template_kwargs: JsonObject | None = None,
        use_tqdm: bool = False,
    ) -> list[Completion]:
        """Like `generate`, for one conversation or many, in the format of Chat Completions.

        Without `params`, an answer may run up to the model's length limit.
        """
        groups = self._chat_groups(messages, params, tools, chat_template_kwargs, streamed=False)
        return self._complete(groups, use_tqdm)

    def stream(self, prompts: Prompt | Sequence[Prompt], params: Params = None) -> Stream:
        """Yields `(index, delta)`: what is new in the completion at that index of `generate`.

        Closing or dropping the stream aborts its requests. So does a later call, after which
        reading on is an error.
        """
        return self._run(self._new_call(self._text_groups(prompts, params), streamed=True))

    def stream_chat(
        self,
        messages: Conversation | Sequence[Conversation],
        params: Params = None,
        *,
        tools: Sequence[JsonObject] | None = None,
        chat_template_kwargs: JsonObject | None = None,
    ) -> Stream:
        """What `stream` is to `generate`, this is to `chat`."""
        groups = self._chat_groups(messages, params, tools, chat_template_kwargs, streamed=True)
        return self._run(self._new_call(groups, streamed=True))

    def load_weights(self, weights: WeightsArgument) -> None:
        """Replace all weights in place, and clear the prefix cache.

        `weights` is a folder, a Hugging Face id, or named tensors in the checkpoint's format. A
        wrong set raises a `StartupError`, and changes nothing.
        """
        checked = self._engine.prepare_weights(read_weights(weights, self._options))
        self._end_open_call()
        try:
            self._unfinished_load = checked
            self._finish_load()
        except KeyboardInterrupt:
            # The old weights are partly overwritten, so the only way is forward.
            self._finish_load()
            raise

    def reset_prefix_cache(self) -> None:
        """Forget all cached prefixes."""
        self._end_open_call()
        self._guarded(lambda engine: engine.reset())

    def close(self) -> None:
        """Free the model and end its processes, as garbage collection and exit also do."""
        self._engine_unless_closed = None
        self._open_call = None
        self._unfinished_load = None
        self._resources.close()
        gc.collect()
        torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def engine(self) -> Engine:
        """The engine itself, which is internal."""
        if not isinstance(self._engine, LocalEngine):
            raise AttributeError("this LLM's engines run in other processes")
        return self._engine.engine

    def _start_engine(self) -> AnyEngine:
        if self._options.tensor_parallel_size == 1 or "RANK" in os.environ:
            return LocalEngine(self._options)
        connection = RankConnection(self._options)
        self._resources.callback(connection.close)
        return RemoteEngine(connection)

    @property
    def _engine(self) -> AnyEngine:
        if self._engine_unless_closed is None:
            raise RuntimeError("this LLM has been closed")
        return self._engine_unless_closed

    @cached_property
    def _chat_format(self) -> ChatFormat:
        max_model_len = self._engine.limits.max_model_len
        return ChatFormat(self.tokenizer, self._config.model_type, max_model_len)

    def _text_groups(self, prompts: Any, params: Params) -> list[PromptGroup]:
        prompt_list = as_prompt_list(prompts)
        params_list = _params_for_each(params, len(prompt_list), default=SamplingParams())
        groups = []
        for prompt, prompt_params in zip(prompt_list, params_list, strict=True):
            token_ids = self.tokenizer.encode_prompt(prompt, self._engine.limits.max_model_len)
            answers = [
                Answer(OutputProcessor(self.tokenizer, token_ids, prompt_params), prompt_params)
                for _ in range(prompt_params.n)
            ]
            groups.append(PromptGroup(token_ids, prompt_params, answers))
        return groups

    def _chat_groups(
        self, messages: Any, params: Params, tools: Any, template_kwargs: Any, streamed: bool
    ) -> list[PromptGroup]:
        conversations = as_conversation_list(messages)
        unlimited = SamplingParams(max_tokens=None)
        params_list = _params_for_each(params, len(conversations), default=unlimited)
        shared = {"tools": tools, "chat_template_kwargs": template_kwargs}
        return [
            chat_group(self._chat_format, shared | {"messages": chat}, chat_params, streamed)
            for chat, chat_params in zip(conversations, params_list, strict=True)
        ]

    def _new_call(self, groups: list[PromptGroup], streamed: bool) -> Call:
        limits = self._engine.limits
        for group in groups:
            limits.check(group.token_ids, group.params)
        call = Call(groups, self._next_request_id, streamed)
        self._next_request_id = call.request_ids.stop
        return call

    def _complete(self, groups: list[PromptGroup], use_tqdm: bool) -> list[Completion]:
        call = self._new_call(groups, streamed=False)
        with contextlib.closing(self._run(call, use_tqdm)) as stream:
            by_index = dict(stream)
        return [by_index[index] for index in range(len(call.answers))]

    def _run(self, call: Call, use_tqdm: bool = False) -> Stream:
        self._end_open_call()
        self._finish_load()
        progress = tqdm(
            total=len(call.answers), desc="Generating", miniters=0, disable=not use_tqdm
        )
        try:
            self._open_call = call
            self._guarded(call.start)
            while call.num_unfinished:
                if self._open_call is not call:
                    raise RuntimeError("this stream was ended by a later call of its LLM")
                deltas = self._guarded(call.step)
                progress.set_postfix_str(f"{call.num_output_tokens} tokens", refresh=False)
                progress.update(len(deltas))
                yield from deltas
        finally:
            progress.close()
            # A stream that is still open at exit is closed when torch may already be gone.
            if self._open_call is call and not sys.is_finalizing():
                self._end_open_call()

    def _end_open_call(self) -> None:
        call = self._open_call
        if call:
            self._guarded(lambda engine: engine.abort(call.request_ids))
            self._open_call = None

    def _finish_load(self) -> None:
        """Nothing is generated from a mixture of old and new weights."""
        weights = self._unfinished_load
        if weights is not None:
            self._guarded(lambda engine: engine.load_weights(weights))
            self._unfinished_load = None
            self._engine.release_weights()

    def _guarded(self, action: Callable[[AnyEngine], Result]) -> Result:
        """Run `action`, and reset the engine if an exception may have left it half updated."""
        engine = self._engine
        grad_enabled = torch.is_grad_enabled()
        try:
            self._reset_if_needed()  # A second interrupt may have cut the previous reset short.
            self._needs_reset = True
            result = action(engine)
            self._needs_reset = False
            return result
        except RequestError:
            # This is raised between the engine's calls, so the prefix cache can stay.
            self._needs_reset = False
            raise
        finally:
            # An interrupt can land anywhere, even inside `torch.no_grad`'s own entry and exit.
            torch.set_grad_enabled(grad_enabled)
            self._reset_if_needed()

    def _reset_if_needed(self) -> None:
        if self._needs_reset:
            self._engine.reset()
            self._needs_reset = False


def _params_for_each(
    params: Any, num_prompts: int, default: SamplingParams
) -> list[SamplingParams]:
    if params is None:
        params = default
    if isinstance(params, SamplingParams):
        return [params] * num_prompts
    expected = "params must be a SamplingParams or a list of them"
    if not isinstance(params, Collection) or isinstance(params, Mapping | str | bytes):
        raise RequestError(f"{expected}, not {type(params).__name__}")
    params_list = list(params)
    for item in params_list:
        if not isinstance(item, SamplingParams):
            raise RequestError(f"{expected}, not a list with {type(item).__name__}")
    if len(params_list) != num_prompts:
        raise RequestError(
            f"{num_prompts} prompts need one SamplingParams or as many, not {len(params_list)}"
        )
    return params_list
