"""The loop: launch a step, and meanwhile take in the results of the one before it."""

import hashlib
import random
import secrets
from collections.abc import Hashable
from dataclasses import dataclass

import torch

from minidsv4.configs.files import checked_config
from minidsv4.configs.options import EngineOptions
from minidsv4.configs.sampling import SamplingParams
from minidsv4.distributed import TensorParallelGroup
from minidsv4.engine.outputs import Limits, Output
from minidsv4.engine.postprocess import apply_results
from minidsv4.engine.request import Request
from minidsv4.engine.runner import StepOutput
from minidsv4.engine.sampling.grammar_client import Matcher
from minidsv4.engine.scheduler import Scheduler
from minidsv4.engine.startup.build import build_runner, place_weights
from minidsv4.engine.startup.cluster import join_ranks
from minidsv4.engine.startup.device import choose_device
from minidsv4.engine.startup.loading import Weights, with_device_defaults
from minidsv4.engine.startup.reloading import replace_weights
from minidsv4.engine.startup.step_cost import create_step_limit
from minidsv4.engine.startup.warmup import create_budget
from minidsv4.engine.step import Step
from minidsv4.engine.trace import Trace
from minidsv4.engine.tracing import tracing
from minidsv4.engine.transfer import Download
from minidsv4.errors import RequestError
from minidsv4.kernels.invariance import batch_invariant_mode
from minidsv4.mem_cache.manager import KVCacheManager
from minidsv4.model.layers.moe import MoE
from minidsv4.offload.expert_cache import ExpertCacheStats


@dataclass
class Counters:
    """Totals since start-up."""

    steps: int = 0
    rows_skipped_by_replay: int = 0
    drafts: int = 0  # one for each request in each step that drafted
    proposed_tokens: int = 0
    accepted_tokens: int = 0


@dataclass(frozen=True)
class LaunchedStep:
    step: Step
    output: Download[StepOutput]


class Engine:
    """Not thread-safe. Stop strings are the caller's job, since the engine knows no text.

    With several ranks, each one's engine must get the same calls in the same order.
    """

    def __init__(self, options: EngineOptions, tp: TensorParallelGroup | None = None) -> None:
        """Without `tp`, the ranks find each other through the environment."""
        self.config = checked_config(options)
        device = choose_device(options)
        options = with_device_defaults(options, device)
        self.tp = tp or join_ranks(options, device)
        options, experts = place_weights(options, self.config, device, self.tp)
        self.options = options
        with batch_invariant_mode(options.batch_invariant):
            self.runner, capacity = build_runner(options, self.config, experts, device, self.tp)
            self.budget = create_budget(options, self.runner, capacity)
            step_limit = create_step_limit(options, self.runner, capacity)
        self.model = self.runner.stages.model
        self.pool = self.runner.stages.pool
        self.expert_cache = self.runner.stages.expert_cache
        self.limits = Limits(self.config.vocab_size, capacity.max_model_len)

        self.max_requests = capacity.max_requests
        self.cache = KVCacheManager(self.pool, capacity.max_requests, options.enable_prefix_caching)
        self.scheduler = Scheduler(self.cache, capacity.max_rows, self.budget, step_limit)

        self.requests: dict[int, Request] = {}
        self.launched: LaunchedStep | None = None
        self.overlap = device.type == "cuda"  # a CPU has nothing else to do while its step runs
        self.counters = Counters()
        self.expert_stats = ExpertCacheStats()  # of all ranks, up to the last collected step
        # For requests without a seed. All ranks must draw the same.
        self.seeds = random.Random(self.tp.broadcast_message(secrets.token_bytes(32), bytes))

    @property
    def busy(self) -> bool:
        return bool(self.requests or self.launched)

    def add(
        self,
        request_id: int,
        prompt: list[int],
        params: SamplingParams,
        choice: int = 0,
        matcher: Matcher | None = None,
        caller: Hashable = None,
    ) -> None:
        """`choice` tells apart the `n` answers to one prompt under one seed.

        Requests with the same `caller` share one turn in the scheduler. By default it is the
        request's id.

        A grammar needs its `matcher` on rank 0 alone, whose tokens the other ranks take. The caller
        aborts a request whose output has an error.
        """
        assert params.grammar is None or matcher or self.tp.rank > 0
        token_ids = self.limits.check(prompt, params)
        max_num_tokens = self.limits.max_model_len
        if params.max_tokens is not None:
            max_num_tokens = len(prompt) + params.max_tokens
        eos_token_ids = [] if params.ignore_eos else self.config.eos_token_id
        # Logits are needed from this token on, so replay starts as if the prompt ended here. Under
        # bounded replay, asking for prompt logprobs can therefore change the output slightly.
        first_scored_token = min(params.prompt_logprobs_from or len(prompt), len(prompt))
        seed = self.seeds.getrandbits(64) if params.seed is None else params.seed
        request = Request(
            id=request_id,
            token_ids=token_ids,
            params=params,
            num_prompt_tokens=len(prompt),
            max_num_tokens=max_num_tokens,
            stop_token_ids=frozenset(params.stop_token_ids + eos_token_ids),
            noise_seed=noise_seed(seed, choice),
            replay_start=self.model.replay_start(self.options.decoder_replay, first_scored_token),
            next_scored_token=first_scored_token,
            caller=request_id if caller is None else caller,
            matcher=matcher,
            trace=self._new_trace(params),
        )
        self.requests[request_id] = request
        self.scheduler.add(request)

    def abort(self, request_id: int) -> None:
        request = self.requests.pop(request_id, None)
        if request:
            self.scheduler.remove(request)

    def reset(self) -> None:
        """Forget all requests and cached pages, which an exception may have left half updated."""
        if self.runner.stages.state.device.type == "cuda":
            torch.cuda.synchronize()
        self.requests.clear()
        self.launched = None
        prefix_caching = self.options.enable_prefix_caching
        self.cache = KVCacheManager(self.pool, self.max_requests, prefix_caching)
        old = self.scheduler
        self.scheduler = Scheduler(self.cache, old.max_rows, old.budget, old.step_limit)
        self.scheduler.preemptions = old.preemptions

    @torch.no_grad()
    def load_weights(self, weights: Weights) -> None:
        """Replace all weights in place, with a set that has passed `check_weights`.

        Requests and cached pages go, since they rest on the old weights.
        """
        self.reset()
        with batch_invariant_mode(self.options.batch_invariant):
            replace_weights(self.options, self.config, weights, self.runner.stages)

    @torch.no_grad()
    def step(self) -> list[Output]:
        """On a GPU, the outputs are those of the step that the previous call launched."""
        step = self.scheduler.schedule()
        if step is None:
            return self._collect()
        with batch_invariant_mode(self.options.batch_invariant), tracing(self.runner.stages, step):
            forward = self.runner.forward(step)
            self.scheduler.publish(step)
            # This comes before sampling, because a grammar's mask depends on the previous token.
            outputs = self._collect()
            self.launched = LaunchedStep(step, self.runner.sample(step, forward))
        if not self.overlap:
            outputs += self._collect()
        return outputs

    def _new_trace(self, params: SamplingParams) -> Trace | None:
        if not params.wants_trace:
            return None
        layers = self.model.layers
        if not set(params.return_hidden_states) <= set(range(len(layers))):
            raise RequestError(f"return_hidden_states: the layers are 0 to {len(layers) - 1}")
        if params.return_routed_experts and not isinstance(layers[0].ffn, MoE):
            raise RequestError("return_routed_experts: the model has no experts")
        return Trace()

    def _collect(self) -> list[Output]:
        """Wait for the launched step, and apply its results."""
        if self.launched is None:
            return []
        step = self.launched.step
        result = self.launched.output.wait()
        self.launched = None
        self._count(step, result)
        outputs = apply_results(step, result.sampled, self.scheduler)
        for output in outputs:
            if output.finish_reason:
                self.abort(output.request_id)
        return outputs

    def _count(self, step: Step, result: StepOutput) -> None:
        self.counters.steps += 1
        self.counters.rows_skipped_by_replay += step.num_rows - step.num_replay_rows
        if self.budget and result.survival is not None:
            num_decodes = len(step.decodes)
            _, num_kept = result.sampled.kept[:num_decodes].unbind(1)
            num_accepted = int(num_kept.sum()) - num_decodes  # the last is the model's own token
            self.budget.observe(result.survival.tolist(), step.num_proposals, num_accepted)
            self.counters.drafts += num_decodes
            self.counters.proposed_tokens += step.num_proposals
            self.counters.accepted_tokens += num_accepted
        if self.expert_cache:
            assert result.expert_totals is not None
            misses_before = self.expert_stats.misses
            self.expert_stats = self.expert_cache.stats(result.expert_totals)
            if self.budget and not step.prefills:
                self.budget.observe_misses(self.expert_stats.misses - misses_before, step.num_rows)


def noise_seed(seed: int, choice: int) -> int:
    """63 bits, whatever integer the user gave."""
    digest = hashlib.sha256(f"{seed} {choice}".encode()).digest()
    return int.from_bytes(digest[:8]) >> 1
