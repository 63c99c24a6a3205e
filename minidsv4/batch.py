"""What one step hands the model."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Groups:
    """Where the rows stand among the groups of positions that are compressed to one entry."""

    start: Tensor  # [rows] the first position of the group, if the row ends one
    slot: Tensor  # [rows] where to write that group's entry; else the sink
    visible: Tensor  # [rows] how many groups are complete
    behind: Tensor  # [rows] how many rows of its request the step has before it
    state_slot: Tensor  # [rows] where to keep the compressor's state, if a later step can need it; else the sink


@dataclass(frozen=True)
class Batch:
    """A ragged list of rows, each one (request, position, token), with finished cache slots.

    A step has up to three: all rows, the replay rows and the draft rows. Padding rows belong to request 0,
    whose slots are the sink. In a list of slots to read, -1 stands for nothing.
    """

    request: Tensor  # [rows] the row's line in the page tables
    position: Tensor  # [rows]
    tokens: Tensor  # [rows, history] the row's token, then those before it; -1 before the start
    full_slot: Tensor  # [rows] where to write what is kept for the whole context
    window_slot: Tensor  # [rows] where to write what slides out
    window: Tensor  # [rows, width] the window slots to read
    replay_window: Tensor  # the same from the replay start on, for the layers after the cut
    groups: dict[int, Groups]  # by compression ratio
    source: Tensor  # [rows] the row's index among all rows of the step
    longest: int  # the host's bound on every row's context
    uses_replay_batch: bool
