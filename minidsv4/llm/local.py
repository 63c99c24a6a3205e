"""An engine in the caller's process: the only rank, or one of those that torchrun has started."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from torch import Tensor

from minidsv4.configs.options import EngineOptions
from minidsv4.engine.engine import Engine
from minidsv4.engine.outputs import Output
from minidsv4.engine.sampling.grammar_client import Grammars
from minidsv4.engine.startup.loading import Weights
from minidsv4.engine.startup.reloading import check_weights
from minidsv4.engine.trace import Trace
from minidsv4.engine.trace_tensors import stack_trace
from minidsv4.llm.answers import PromptGroup


class LocalEngine:
    def __init__(self, options: EngineOptions) -> None:
        self.engine = Engine(options)
        self.limits = self.engine.limits
        self._grammars = Grammars(options.tokenizer_folder(), self.engine.config)
        self._traces: dict[int, Trace] = {}  # They outlive their requests, until they are taken.

    def add(self, first_request_id: int, groups: list[PromptGroup], streamed: bool) -> None:
        """Add `n` requests for each group, with consecutive ids.

        A call is one caller to the scheduler, and so gets full steps. If it is `streamed`, the gaps
        between tokens matter, and each group is a caller.
        """
        request_id = first_request_id
        grammar_process = None
        for group in groups:
            params = group.params
            caller = request_id if streamed else first_request_id
            for choice in range(params.n):
                matcher = None
                if params.grammar is not None:
                    grammar_process = grammar_process or self._grammars.start_worker()
                    grammar_process.compile(params.grammar)
                    matcher = grammar_process.matcher(params.grammar)
                self.engine.add(request_id, group.token_ids, params, choice, matcher, caller)
                trace = self.engine.requests[request_id].trace
                if trace:
                    self._traces[request_id] = trace
                request_id += 1

    def step(self) -> list[Output]:
        return self.engine.step()

    def take_trace(self, request_id: int, num_positions: int, num_logits: int) -> dict[str, Tensor]:
        return stack_trace(self._traces.pop(request_id), num_positions, num_logits)

    def abort(self, request_ids: Iterable[int]) -> None:
        for request_id in request_ids:
            self.engine.abort(request_id)
            self._traces.pop(request_id, None)
        if self.engine.busy and not self.engine.requests:
            self.engine.step()  # This only collects the step in flight.

    def reset(self) -> None:
        self.engine.reset()
        self._traces.clear()

    def prepare_weights(self, weights: Weights) -> Weights:
        """The argument for `load_weights`, or a `StartupError`. This changes nothing."""
        # The first check imports parts of torch, which Ctrl-C would leave broken for good.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(check_weights, self.engine.options, self.engine.config, weights).result()
        return weights

    def load_weights(self, weights: Weights) -> None:
        self.engine.load_weights(weights)

    def release_weights(self) -> None:
        """Free what `prepare_weights` has made, which here is nothing."""
