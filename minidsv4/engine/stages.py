"""The parts of a step that run on the device alone, and so can be captured in CUDA graphs.

A stage is given sizes and the step's `uses_replay_batch`. It reads everything else from
`DeviceState`, whose tensors stay in place.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from minidsv4.batch import Batch, BatchShape
from minidsv4.distributed import TensorParallelGroup
from minidsv4.engine.device_state import DeviceState
from minidsv4.engine.sampling.sampler import FinalRows, Sampler
from minidsv4.mem_cache.translator import SINK
from minidsv4.model.base import CutState, Model
from minidsv4.offload.expert_cache import ExpertCache
from minidsv4.speculative.budget import allot_proposals
from minidsv4.speculative.dspark import DSpark


@dataclass(frozen=True)
class Stages:
    model: Model[Any, Any]
    drafter: DSpark | None
    pool: Any  # a `BaseSWAKVPool`, of the kind that the model made
    state: DeviceState
    sampler: Sampler
    tp: TensorParallelGroup
    expert_cache: ExpertCache | None = None  # the model's layers use it themselves

    def draft(self, num_requests: int) -> Tensor:
        """Add proposals to the decodes' spans. Returns their survival [num_requests, block]."""
        assert self.drafter
        block_size = self.drafter.block_size
        batch = self.state.draft_batch(num_requests, block_size, self.pool)
        requests = batch.request_indices[::block_size]
        temperature = self.sampler.temperature[requests]
        draft = self.drafter(batch, self.pool, temperature, self.sampler.noise_seeds[requests])

        survival = draft.confidence.sigmoid().nan_to_num_(0).cumprod(1)
        survival.masked_fill_(requests[:, None] == SINK, -1)  # padding must get no rows
        proposals = self.tp.broadcast(draft.token_ids)
        survival = self.tp.broadcast(survival)
        counts = allot_proposals(survival, self.state.num_proposals)
        self.state.add_proposals(requests, proposals, counts)
        return survival

    def whole(self, shape: BatchShape, uses_replay_batch: bool) -> FinalRows:
        """All rows through all layers."""
        assert not uses_replay_batch
        batch = self.state.batch(shape, self.pool)
        cut_state = self.model.front(batch, self.pool, uses_replay_batch)
        return self._from_cut(cut_state, batch, uses_replay_batch)

    def front(self, shape: BatchShape, uses_replay_batch: bool) -> CutState:
        """All rows up to the cut layer's KV write."""
        assert uses_replay_batch
        batch = self.state.batch(shape, self.pool)
        cut_state: CutState = self.model.front(batch, self.pool, uses_replay_batch)
        return cut_state

    def back(self, cut_state: CutState, shape: BatchShape, uses_replay_batch: bool) -> FinalRows:
        """The replay batch, from the cut on."""
        assert uses_replay_batch
        batch = self.state.replay_batch(shape, self.pool)
        return self._from_cut(cut_state, batch, uses_replay_batch)

    def _from_cut(self, cut_state: CutState, batch: Batch, uses_replay_batch: bool) -> FinalRows:
        output = self.model.back(cut_state, batch, self.pool, uses_replay_batch)
        if self.drafter:
            self.drafter.write_context(cut_state, output, batch, self.pool, uses_replay_batch)
        return FinalRows(output.hidden_states, batch.request_indices, batch.positions)
