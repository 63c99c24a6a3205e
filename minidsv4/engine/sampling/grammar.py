"""Constrained decoding, by llguidance: which tokens each row of a step may yield."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from minidsv4.engine.device_state import DeviceState
from minidsv4.engine.sampling.grammar_client import GrammarProcess, Matcher
from minidsv4.engine.step import Step
from minidsv4.engine.transfer import upload


@dataclass(frozen=True)
class ConstrainedRows:
    matcher: Matcher
    first_row: int  # among the step's sampled rows
    proposals: list[int]


def row_masks(step: Step, state: DeviceState) -> dict[int, bytes]:
    """A bit for each token, for those of the step's sampled rows that a grammar constrains.

    The previous step has been collected, so each matcher stands at its request's last token. Only
    proposals are unknown to the host, and only for them does it wait for the device.
    """
    masks: dict[int, bytes] = {}
    # Workers compute side by side, but each has one command at a time, so that no socket fills up.
    unanswered: dict[GrammarProcess, ConstrainedRows] = {}

    def receive(rows: ConstrainedRows) -> None:
        masks.update(enumerate(rows.matcher.receive_masks(), rows.first_row))

    for rows in _constrained_rows(step, state):
        process = rows.matcher.process
        if process in unanswered:
            receive(unanswered[process])
        rows.matcher.request_masks(rows.proposals)
        unanswered[process] = rows
    for rows in unanswered.values():
        receive(rows)
    return masks


def _constrained_rows(step: Step, state: DeviceState) -> list[ConstrainedRows]:
    constrained = []
    first_row = 0
    if any(span.request.matcher for span in step.decodes):
        for span, proposals in zip(step.decodes, _fetch_proposals(step, state), strict=True):
            if span.request.matcher:
                constrained.append(ConstrainedRows(span.request.matcher, first_row, proposals))
            first_row += 1 + len(proposals)

    first_row = len(step.decodes) + step.num_proposals
    for span in step.prefills:
        num_sampled = span.num_rows - span.num_unsampled
        if num_sampled and span.request.matcher:
            constrained.append(ConstrainedRows(span.request.matcher, first_row, []))
        first_row += num_sampled
    return constrained


def _fetch_proposals(step: Step, state: DeviceState) -> list[list[int]]:
    """Those that each decode verifies in this step."""
    if not step.num_proposals:
        return [[] for _ in step.decodes]
    requests = state.spans.request_indices[: len(step.decodes), None]
    num_rows = state.spans.num_rows[: len(step.decodes), None]
    offsets = torch.arange(1, step.decodes[0].max_advance, device=state.device)
    drafted = state.token_ids[requests, state.num_computed[requests] + offsets]
    return [tokens[: count - 1] for count, *tokens in torch.cat([num_rows, drafted], 1).tolist()]


def apply_masks(logits: Tensor, masks: dict[int, bytes], first_row: int) -> Tensor:
    """`logits` are those of the sampled rows from `first_row` on."""
    num_rows, vocab_size = logits.shape
    rows = [row for row in range(num_rows) if first_row + row in masks]
    if not rows:
        return logits
    bitmasks = [np.frombuffer(masks[first_row + row], np.uint8) for row in rows]
    packed = upload(bitmasks, logits.device, np.uint8)
    bits = packed[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=logits.device) & 1
    is_forbidden = bits.flatten(1)[:, :vocab_size] == 0
    indices = upload(rows, logits.device)
    return logits.index_copy(0, indices, logits[indices].masked_fill_(is_forbidden, -torch.inf))
