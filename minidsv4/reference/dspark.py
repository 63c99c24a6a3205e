"""DSpark's drafter: a few more blocks that propose several tokens in one pass."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from minidsv4.reference.checkpoint import Checkpoint
from minidsv4.reference.model import Block, Transformer
from minidsv4.reference.ops import hc_expand, hc_pre, rmsnorm


@dataclass(frozen=True)
class Draft:
    """The proposals after position p. Row k is for position p + 2 + k."""

    tokens: Tensor  # int64 [dspark_block_size]
    logits: Tensor  # [dspark_block_size, vocab_size], with the Markov head's term
    confidence: Tensor  # [dspark_block_size], the logit of "accepted, if all before it are"


class Drafter:
    def __init__(self, weights: Checkpoint, target: Transformer, rounding: bool) -> None:
        config = target.config
        self.config = config
        self.embed = target.embed
        self.head = target.head

        taps_dim = len(config.dspark_target_layer_ids) * config.hidden_size
        self.main_proj = weights.matrix("mtp.0.main_proj", config.hidden_size, taps_dim)
        self.main_norm = weights.norm("mtp.0.main_norm", config.hidden_size)
        self.layers = [
            Block(weights / f"mtp.{i}", config, config.num_hidden_layers + i, rounding)
            for i in range(config.num_nextn_predict_layers)
        ]

        last = weights / f"mtp.{len(self.layers) - 1}"
        rank = config.dspark_markov_rank
        self.norm = last.norm("norm", config.hidden_size)
        self.markov_embed = last.matrix("markov_head.embed", config.vocab_size, rank)
        self.markov_head = last.matrix("markov_head.head", config.vocab_size, rank)
        self.confidence_head = last.matrix("confidence_head.proj", 1, config.hidden_size + rank)

    def __call__(self, taps: Tensor, position: int, next_token_id: int) -> Draft:
        """The greedy draft, once the model has run `position` and chosen `next_token_id`.

        `taps` [rows, num_taps, hidden] are those of the window that ends at `position`.
        """
        config = self.config
        context = rmsnorm(F.linear(taps.flatten(1), self.main_proj), self.main_norm)
        context_positions = torch.arange(position + 1 - len(taps), position + 1, device=taps.device)

        # Only the block's first token is known. The noise token stands in for the others.
        positions = position + 1 + torch.arange(config.dspark_block_size, device=taps.device)
        token_ids = torch.full_like(positions, config.dspark_noise_token_id)
        token_ids[0] = next_token_id
        streams = hc_expand(self.embed[token_ids], config.hc_mult)
        for block in self.layers:
            context_kv = block.attn.window_kv(context, context_positions)
            streams, _ = block(streams, positions, {}, selection=None, context_kv=context_kv)

        # The rows ran in parallel. The Markov head ties each proposal to the one before it.
        tokens, logits, confidence = [], [], []
        token_id = token_ids[0]
        for hidden_state in hc_pre(streams):
            markov = self.markov_embed[token_id]
            row_logits = self.head @ rmsnorm(hidden_state, self.norm) + self.markov_head @ markov
            token_id = row_logits.argmax()
            tokens.append(token_id)
            logits.append(row_logits)
            confidence.append(self.confidence_head @ torch.cat([hidden_state, markov]))
        return Draft(torch.stack(tokens), torch.stack(logits), torch.cat(confidence))
