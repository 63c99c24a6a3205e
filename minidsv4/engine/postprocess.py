"""From a finished step's tensors, now on the host, to each request's new tokens and output."""

from minidsv4.engine.outputs import FinishReason, Logprobs, Output
from minidsv4.engine.request import Request
from minidsv4.engine.sampling.sampler import SamplerOutput
from minidsv4.engine.scheduler import Scheduler
from minidsv4.engine.step import Step
from minidsv4.kernels.ops.logprobs import LogprobTensors


def apply_results(step: Step, sampled: SamplerOutput, scheduler: Scheduler) -> list[Output]:
    """Returns an output for each request that has something new. The caller ends finished ones."""
    token_ids = tuple(sampled.token_ids.tolist())
    logprobs = _to_list(sampled.logprobs)
    prompt_logprobs = _to_list(sampled.prompt_logprobs)
    firsts, kept_counts = sampled.kept.T.tolist()
    num_drafting = len(step.decodes) if step.num_proposals else 0
    outputs = []
    scored_end = 0
    for index, (span, first, num_kept) in enumerate(
        zip(step.spans, firsts, kept_counts, strict=True)
    ):
        scored_start = scored_end
        scored_end += len(span.scored_rows)
        request = span.request
        if span.admission_order != request.admission_order:
            continue  # It ended or was preempted while this step was in flight.

        new_tokens, finish_reason = _append_tokens(request, token_ids[first : first + num_kept])
        scheduler.confirm(span, len(new_tokens))
        request.num_skipped_rows += span.num_skipped
        if index < num_drafting:
            request.num_drafts += 1
            request.num_accepted_tokens += num_kept - 1
        # Only rank 0 knows of an error, so ending the request is left to the caller.
        error = request.matcher.advance(list(new_tokens)) if request.matcher else None
        output = Output(
            request_id=request.id,
            cached_tokens=request.num_cached_tokens or 0,
            tokens=new_tokens,
            finish_reason=finish_reason,
            error=error,
            queue_seconds=request.queue_seconds,
            skipped_rows=request.num_skipped_rows,
            drafts=request.num_drafts,
            accepted_tokens=request.num_accepted_tokens,
        )
        num_top = request.params.logprobs
        if span.scored_rows:
            scored = prompt_logprobs[scored_start:scored_end]
            output.prompt_logprobs = _truncate(scored, num_top or 0)
        if num_top is not None:
            output.logprobs = _truncate(logprobs[first : first + len(new_tokens)], num_top)
        if new_tokens or span.scored_rows or finish_reason:
            outputs.append(output)
    return outputs


def _append_tokens(
    request: Request, token_ids: tuple[int, ...]
) -> tuple[tuple[int, ...], FinishReason | None]:
    """Returns the tokens that the request took before it finished, if it did."""
    if token_ids and len(request.token_ids) == request.max_num_tokens:  # it asked for none
        return (), "length"
    for count, token_id in enumerate(token_ids, start=1):
        finish_reason = request.append(token_id)
        if finish_reason:
            return token_ids[:count], finish_reason
    return token_ids, None


def _to_list(tensors: LogprobTensors | None) -> list[Logprobs]:
    if tensors is None:
        return []
    rows = zip(
        tensors.logprobs.tolist(),
        tensors.top_token_ids.tolist(),
        tensors.top_logprobs.tolist(),
        strict=True,
    )
    return [Logprobs(value, list(zip(ids, top, strict=True))) for value, ids, top in rows]


def _truncate(rows: list[Logprobs], num_top: int) -> list[Logprobs]:
    """A step computes as many alternatives as any of its requests wants."""
    return [Logprobs(row.logprob, row.top[:num_top]) for row in rows]
