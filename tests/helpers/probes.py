"""Looking into an engine while it runs."""

import contextlib
from unittest import mock

import torch

from helpers.checkpoints import DRAFT_BLOCK
from helpers.engines import eagerly
from helpers.jobs import Job, run
from helpers.oracles import assert_close
from minidsv4.speculative.dspark import DSpark


def watch(owner, name, callback):
    """Meanwhile, `callback(result, *args)` follows each call, and may replace its result."""
    original = getattr(owner, name)

    def watched(*args, **kwargs):
        result = original(*args, **kwargs)
        replacement = callback(result, *args)
        return result if replacement is None else replacement

    return mock.patch.object(owner, name, watched)


def watch_logits(engine, callback):
    """Of the rows that are sampled or scored, and not of the drafter's."""
    return watch(engine.runner.stages.sampler, "head", lambda logits, _: callback(logits))


def forced_first_token(engine, token_id):
    token_ids = torch.arange(engine.config.vocab_size, device=engine.options.device)
    biases = [1e4 * (token_ids == token_id)]
    return watch_logits(engine, lambda logits: logits + biases.pop() if biases else None)


def real_rows(engine, batch):
    """(row, request id, position) for each row that is no padding."""
    running = engine.scheduler.running
    ids = {allocation.request_index: request.id for request, allocation in running.items()}
    rows = enumerate(zip(batch.request_indices.tolist(), batch.positions.tolist(), strict=True))
    return [(row, ids[index], position) for row, (index, position) in rows if index]


@contextlib.contextmanager
def layer_rows(engine, value):
    """Gathers `value(streams before, streams after, batch)` by [request id, layer, position].

    A later run of a row wins.
    """
    seen = {}
    layers = engine.model.layers

    def record(result, layer, before, selection, batch, pool):
        if layer in layers:
            after, _ = result
            values = value(before.values, after.values, batch).to("cpu", copy=True)
            for row, request_id, position in real_rows(engine, batch):
                seen[request_id, layers.index(layer), position] = values[row]

    with eagerly(), watch(type(layers[0]), "__call__", record):
        yield seen


def engram_rows(engine):
    def table_rows(before, after, batch):
        engrams = engine.model.engrams.values()
        return torch.stack([engram.hash(batch.token_history) for engram in engrams], 1)

    return layer_rows(engine, table_rows)


@contextlib.contextmanager
def drafts(engine):
    """Gathers (tokens, logits, confidence) by [request id, the model's last position]."""
    seen = {}

    def record(draft, drafter, batch, *args):
        parts = (draft.token_ids, torch.stack(draft.logits, 1), draft.confidence)
        parts = [x.to("cpu", copy=True) for x in parts]
        for row, request_id, position in real_rows(engine, batch)[::DRAFT_BLOCK]:
            seen[request_id, position - 1] = [x[row // DRAFT_BLOCK] for x in parts]

    with eagerly(), watch(DSpark, "__call__", record):
        yield seen


def prompt_logits(engine, prompt, first=1):
    """The logits from position `first - 1` on, of a prompt that shares its steps with others."""
    calls = []
    job = Job(prompt, 1, prompt_logprobs_from=first, logprobs=8, arrives=1)
    others = Job(prompt[:5], 8), Job(prompt[::-1][:19], 2, arrives=2)
    with watch_logits(engine, lambda logits: calls.append(logits.to("cpu", copy=True))):
        result = run(engine, job, *others)[0]

    # The logprobs that the request was given tell which rows were its own.
    logits = torch.cat(calls)
    given = [[logprob for _, logprob in x.top] for x in result.prompt_logprobs + result.logprobs]
    distances = torch.cdist(torch.tensor(given), logits.log_softmax(1).topk(8).values, p=1)
    distance, rows = distances.nan_to_num(torch.inf).min(1)
    assert distance.max() < 1e-3
    expected = logits[rows[:-1]].log_softmax(1)[range(len(rows) - 1), prompt[first:]]
    assert_close([x.logprob for x in result.prompt_logprobs], expected)
    return logits[rows]
