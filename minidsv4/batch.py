"""What one step hands the model."""

from dataclasses import dataclass

from torch import Tensor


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
    source: Tensor  # [rows] the row's index among all rows of the step
    longest: int  # the host's bound on every row's context
    uses_replay_batch: bool
