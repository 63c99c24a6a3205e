"""What one step hands the model."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class BatchShape:
    """What the host knows of a batch without asking the device."""

    num_rows: int  # padding included
    max_seq_len: int  # no row's context is longer
    # How many consecutive rows each request has. Unknown in a CUDA graph, and with proposals.
    query_lens: tuple[int, ...] | None = None


@dataclass(frozen=True)
class CompressionGroups:
    """Where each row stands among the groups of `ratio` positions that make one compressed entry.

    Each tensor is an integer [rows].
    """

    ratio: int
    start_positions: Tensor  # of the group, if the row ends one
    entry_slots: Tensor  # where to write that group's entry; else the sink
    num_visible: Tensor  # the groups that are complete with this row
    span_offsets: Tensor  # the row's offset within its span
    state_slots: Tensor  # where to keep the compressor's state for later steps; else the sink


@dataclass(frozen=True)
class Batch:
    """A ragged list of rows, each one (request, position, token), with finished cache slots.

    A step has up to three: all rows, the replay rows and the draft rows. Padding rows belong to
    request 0, whose slots are the sink. In a list of slots to read, -1 stands for nothing.
    """

    shape: BatchShape
    request_indices: Tensor  # int64 [rows] the request's row in the page tables
    positions: Tensor  # int64 [rows]
    token_ids: Tensor  # int32 [rows]
    token_history: Tensor  # int32 [rows, n] the token, then those before it; -1 before the start
    row_indices: Tensor  # int64 [rows] the row's index among all rows of the step

    # vLLM's slot mapping, once for each id space.
    full_write_slots: Tensor  # int32 [rows] for what is kept for the whole context
    window_write_slots: Tensor  # int32 [rows] for what slides out

    window_read_slots: Tensor  # int32 [rows, window]
    replay_window_read_slots: Tensor  # the same from the replay start on, for layers after the cut
    groups: dict[int, CompressionGroups]  # by compression ratio


# Is shown a tensor [rows, ...] as the model makes it. A step that runs in a CUDA graph calls none.
Hook = Callable[[Tensor, Batch], None]
