"""The loop: launch a step, then take in the results of the one before it."""

import hashlib
import logging
import random
import secrets
from dataclasses import dataclass
from typing import Any

import torch

from minidsv4.configs.files import checked_config
from minidsv4.configs.options import EngineOptions
from minidsv4.configs.sampling import SamplingParams
from minidsv4.engine.capacity import choose_load
from minidsv4.engine.cluster import choose_device, join
from minidsv4.engine.grammar import Grammars, advance
from minidsv4.engine.loading import load
from minidsv4.engine.outputs import Limits, Logprobs, Output
from minidsv4.engine.plan import check_memory
from minidsv4.engine.request import Request
from minidsv4.engine.scheduler import Scheduler
from minidsv4.engine.setup import build_budget, build_runner
from minidsv4.engine.step import Step
from minidsv4.engine.transfer import Download
from minidsv4.errors import StartupError
from minidsv4.mem_cache.manager import CacheManager

log = logging.getLogger(__name__)


@dataclass
class Counters:
    """Totals since start-up."""

    steps: int = 0
    rows_skipped_by_replay: int = 0
    drafts: int = 0  # one for each request in each step that drafted
    accepted_tokens: int = 0


class Engine:
    """Not thread-safe. Stop strings are the caller's job, since the engine knows no text.

    With several ranks, each one's engine must get the same calls in the same order.
    """

    def __init__(self, options: EngineOptions) -> None:
        self.options, self.config, device = options, checked_config(options), choose_device(options)
        self.tp = join(options, device)
        try:
            loaded = load(
                options, self.config, device, self.tp, check_memory(options, self.config, device)
            )
            most = choose_load(options, device, loaded)
            self.runner, capacity = build_runner(options, loaded, most, device, self.tp)
        except torch.OutOfMemoryError:
            gib = torch.cuda.mem_get_info()[1] / 2**30
            raise StartupError(
                f"the model, one step and the KV pool do not fit this GPU's {gib:.0f} GiB"
            ) from None
        self.limits = Limits(self.config.vocab_size, min(most.length, capacity))
        self.cache = CacheManager(self.runner.pool, most.requests, options.enable_prefix_caching)
        self.budget = build_budget(options, self.runner, most)
        self.scheduler = Scheduler(
            self.cache, most.rows, options.decoder_replay != "off", self.budget
        )
        self.grammars = Grammars(options.tokenizer or options.model, self.config)
        self.overlap = device.type == "cuda"  # a CPU has nothing to do meanwhile
        self.requests: dict[int, Request] = {}
        self.launched: tuple[Step, Download] | None = None
        self.counters, self.seeds = (
            Counters(),
            random.Random(self.tp.broadcast_message(secrets.token_bytes(32), bytes)),
        )
        log.info(
            "%s on %s, %s attention, replay %s, DSpark %s; max-model-len %d, max-num-seqs %d, "
            "max-num-batched-tokens %d, %d tokens of KV cache",
            *(
                self.config.model_type,
                device,
                loaded.backend,
                options.decoder_replay,
                "on" if most.block else "off",
            ),
            *(self.limits.max_model_len, most.requests, most.rows, capacity),
        )

    @property
    def busy(self) -> bool:
        return bool(self.requests or self.launched)

    def add(
        self, request_id: int, prompt: list[int], params: SamplingParams, choice: int = 0
    ) -> None:
        """`choice` tells apart the answers to one prompt under one seed."""
        self.limits.check(prompt, params)
        seed = self.seeds.getrandbits(64) if params.seed is None else params.seed
        key = int.from_bytes(hashlib.sha256(f"{seed} {choice}".encode()).digest()[:8]) >> 1
        limit = (
            self.limits.max_model_len
            if params.max_tokens is None
            else len(prompt) + params.max_tokens
        )
        stops = frozenset(
            params.stop_token_ids + ([] if params.ignore_eos else self.config.eos_token_id)
        )
        scored = min(params.prompt_logprobs_from or len(prompt), len(prompt))
        start = self.runner.model.replay_start(self.options.decoder_replay, scored)
        request = Request(
            request_id, list(prompt), params, len(prompt), limit, stops, key, start, scored
        )
        request.matcher = None if params.grammar is None else self.grammars.matcher(params.grammar)
        self.requests[request_id] = request
        self.scheduler.waiting.append(request)

    def abort(self, request_id: int) -> None:
        if request := self.requests.pop(request_id, None):
            self.scheduler.remove(request)

    @torch.no_grad()
    def step(self) -> list[Output]:
        if not (step := self.scheduler.plan()):
            return self._collect()
        final, worth = self.runner.forward(step)
        outputs = self._collect()
        results = self.runner.sampler(step, final)
        self.launched = step, Download(results if worth is None else results | {"worth": worth})
        return outputs if self.overlap else outputs + self._collect()

    def _collect(self) -> list[Output]:
        if not self.launched:
            return []
        (step, download), self.launched = self.launched, None
        results = download.lists()
        self._count(step, results)
        outputs, scored = [], 0
        for span, (first, kept) in zip(step.spans, results["kept"], strict=True):
            request, scored = span.request, scored + len(span.scored)
            if request not in self.scheduler.running:
                continue
            output, top = Output(request.id, request.cached_tokens or 0), request.params.logprobs
            output.prompt_logprobs = _logprobs(
                results, "prompt", range(scored - len(span.scored), scored), top
            )
            if kept and len(request.tokens) == request.limit:  # no tokens were asked for
                output.finish_reason = "length"
            for index in range(first, first + kept):
                if not output.finish_reason:
                    output.tokens.append(results["tokens"][index])
                    output.finish_reason = request.append(output.tokens[-1])
            if request.matcher and (error := advance(request.matcher, output.tokens)):
                output.finish_reason, output.error = "stop", error
            if top is not None:
                output.logprobs = _logprobs(
                    results, "sampled", range(first, first + len(output.tokens)), top
                )
            request.in_flight -= span.most
            self.scheduler.confirm(
                request, request.length + span.rows - span.sampled + len(output.tokens)
            )
            if output.finish_reason:
                self.abort(request.id)
            if output.tokens or output.prompt_logprobs or output.finish_reason:
                outputs.append(output)
        return outputs

    def _count(self, step: Step, results: dict[str, Any]) -> None:
        self.counters.steps += 1
        self.counters.rows_skipped_by_replay += step.rows - step.replay_rows
        if self.budget and step.proposals:
            accepted = sum(kept - 1 for _, kept in results["kept"][: len(step.decodes)])
            self.budget.observe(results["worth"], step.proposals, accepted)
            self.counters.drafts += len(step.decodes)
            self.counters.accepted_tokens += accepted


def _logprobs(results: dict[str, Any], kind: str, rows: range, top: int | None) -> list[Logprobs]:
    scores = ((results[kind][row], results[f"{kind}_top"][row][: top or 0]) for row in rows)
    return [Logprobs(own, list(zip(tokens, best, strict=False))) for (own, *best), tokens in scores]
