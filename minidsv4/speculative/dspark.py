"""The drafter: a few more layers that propose a block of tokens at once, from the model's taps."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from minidsv4.batch import Batch
from minidsv4.configs.deepseek_v41 import DeepseekV41Config
from minidsv4.kernels.ops.hyper_connections import Mixer
from minidsv4.kernels.ops.linear import linear, linear_float32
from minidsv4.kernels.ops.norm import RMSNorm, rmsnorm
from minidsv4.kernels.ops.quantization import QuantizedTensor
from minidsv4.kernels.ops.sampling import gumbel_sample
from minidsv4.mem_cache.pools import DeepseekKVPool
from minidsv4.model.base import BackOutput, CutState
from minidsv4.model.deepseek_v41 import Block
from minidsv4.model.footprint import LookedUp
from minidsv4.model.layers.hyper_connections import Streams, hc_pre, hc_pre_v4
from minidsv4.model.layers.indexer import Selection
from minidsv4.model.layers.vocab import Embedding, LMHead


@dataclass(frozen=True)
class Draft:
    token_ids: Tensor  # int64 [requests, block] the proposals
    confidence: Tensor  # [requests, block] the logit of acceptance, if all before it are accepted
    logits: list[Tensor]  # for each place in the block, float32 [requests, vocabulary]


@dataclass(eq=False)
class DSpark:
    config: DeepseekV41Config
    embed: Embedding  # the model's
    head: LMHead  # the model's
    main_proj: QuantizedTensor
    main_norm: RMSNorm
    layers: list[Block]
    norm: RMSNorm
    markov_embed: LookedUp[Tensor]  # [vocabulary, markov rank]
    markov_head: Tensor  # [vocabulary, markov rank]
    confidence_head: Tensor  # [1, hidden + markov rank]

    @property
    def block_size(self) -> int:
        return self.config.dspark_block_size

    def write_context(
        self,
        front: CutState,
        back: BackOutput,
        batch: Batch,
        pool: DeepseekKVPool,
        uses_replay_batch: bool,
    ) -> None:
        """Write the draft layers' window entries, for the rows that went through the whole model.

        Those are the rows of `batch`: the replay batch if the step uses one, else all rows.
        """
        front_taps = front.taps  # these exist for all rows
        if uses_replay_batch:
            front_taps = tuple(tap[batch.row_indices] for tap in front_taps)
        taps = torch.cat(front_taps + back.taps, 1)
        context = rmsnorm(linear(taps, self.main_proj), self.main_norm)
        for layer in self.layers:
            layer.attn.write_kv(context, batch, pool)

    def __call__(
        self, batch: Batch, pool: DeepseekKVPool, temperature: Tensor, seeds: Tensor
    ) -> Draft:
        """`batch` has a block of rows for each request, from its last sampled token on.

        The rows write their window entries where the context will later replace them.
        `temperature` and `seeds` are [requests], so that it draws the model's Gumbel noise.
        """
        block_size = self.block_size
        last_tokens = batch.token_ids[::block_size]
        placeholder = self.config.dspark_noise_token_id
        block = F.pad(last_tokens[:, None], (0, block_size - 1), value=placeholder)

        streams = Streams.from_embedding(self.embed(block.flatten()), self.config.hc_mult)
        for layer in self.layers:
            streams, _ = layer(streams, Selection(), batch, pool)
        hidden_states = self.collapse(streams)
        block_logits = self.head(rmsnorm(hidden_states, self.norm)).unflatten(0, block.shape)

        # Only the small Markov head sees the token that was drawn before, so only it runs in turn.
        proposal_positions = batch.positions.view(block.shape) + 1
        tokens = last_tokens
        proposals = []
        markov_states = []
        logits = []
        for k in range(block_size):
            markov_states.append(F.embedding(tokens, self.markov_embed))
            logits.append(block_logits[:, k] + linear_float32(markov_states[k], self.markov_head))
            tokens = gumbel_sample(logits[k], temperature, seeds, proposal_positions[:, k])
            proposals.append(tokens)

        features = torch.cat([hidden_states, torch.stack(markov_states, 1).flatten(0, 1)], 1)
        confidence = linear_float32(features, self.confidence_head).view(block.shape)
        return Draft(torch.stack(proposals, 1), confidence, logits)

    def collapse(self, streams: Streams) -> Tensor:
        return hc_pre(streams)


@dataclass(eq=False)
class DSparkV4(DSpark):
    hc_head: Mixer

    def collapse(self, streams: Streams) -> Tensor:
        return hc_pre_v4(streams, self.hc_head)
