"""The three penalties, `logit_bias`, and `min_tokens`, which is a bias that expires.

A row's counts come from the tokens on the device up to its own position, proposals included. So
they need no wait for the host, and nothing to undo after a rejection.
"""

import numpy as np
import torch
from torch import Tensor

from minidsv4.configs.sampling import MAX_BIASES, MAX_STOP_TOKENS
from minidsv4.engine.device_state import DeviceState
from minidsv4.engine.request import Request
from minidsv4.engine.transfer import upload

POSITIONS_AT_ONCE = 1 << 15  # bounds the temporaries of a long context
STOP_BIAS = -1e9  # finite, so that a grammar that allows nothing else can still end the output


class Penalties:
    """Tables by request index, in which zeros change nothing.

    `logits` is float32 [rows, vocabulary]; `request_indices` and `positions` are int64 [rows].
    """

    def __init__(self, state: DeviceState, num_eos_tokens: int) -> None:
        self.state = state
        num_indices = len(state.num_computed)
        # The presence and frequency penalties, the repetition penalty - 1, and the prompt's length.
        self.settings = torch.zeros(num_indices, 4, device=state.device)
        # Each is a token id, its bias, and the position from which that no longer holds.
        max_biases = MAX_BIASES + MAX_STOP_TOKENS + num_eos_tokens
        self.biases = torch.zeros(num_indices, max_biases, 3, device=state.device)
        self.in_use: set[int] = set()  # the indices whose rows are not zeros

    def load(self, request_index: int, request: Request) -> None:
        params = request.params
        biases = [(token_id, bias, np.inf) for token_id, bias in params.logit_bias.items()]
        if params.min_tokens:
            end = request.num_prompt_tokens + params.min_tokens
            biases += [(token_id, STOP_BIAS, end) for token_id in request.stop_token_ids]
        if params.penalised or biases:
            settings = (
                params.presence_penalty,
                params.frequency_penalty,
                params.repetition_penalty - 1,
                request.num_prompt_tokens,
            )
            padded = np.zeros(self.biases.shape[1:])
            padded[: len(biases)] = np.reshape(biases, (-1, 3))
            self.settings[request_index] = upload(settings, self.state.device, np.float32)
            self.biases[request_index] = upload(padded, self.state.device, np.float32)
            self.in_use.add(request_index)
        elif request_index in self.in_use:
            self.settings[request_index].zero_()
            self.biases[request_index].zero_()
            self.in_use.remove(request_index)

    def add_biases(self, logits: Tensor, request_indices: Tensor, positions: Tensor) -> Tensor:
        token_ids, biases, ends = self.biases[request_indices].unbind(2)
        holds = positions[:, None] + 1 < ends  # a row chooses the token at the next position
        # Atomics add in any order. A token has at most two biases, so from zero they have one sum.
        totals = torch.zeros_like(logits).scatter_add_(1, token_ids.long(), biases * holds)
        return totals.add_(logits)

    def apply(
        self, logits: Tensor, request_indices: Tensor, positions: Tensor, max_seq_len: int
    ) -> Tensor:
        """Presence and frequency count the output, as OpenAI's do.

        Repetition also counts the prompt, as transformers' does.
        """
        presence, frequency, repetition, prompt_length = self.settings[request_indices].split(1, 1)
        total_counts, output_counts = torch.zeros(2, *logits.shape, device=logits.device)
        for start in range(0, max_seq_len, POSITIONS_AT_ONCE):
            end = min(start + POSITIONS_AT_ONCE, max_seq_len)
            token_ids = self.state.token_ids[request_indices, start:end].long()
            token_positions = torch.arange(start, start + token_ids.shape[1], device=logits.device)
            is_seen = token_positions <= positions[:, None]
            is_output = is_seen & (token_positions >= prompt_length)
            # Whole numbers add exactly, in any order.
            total_counts.scatter_add_(1, token_ids, is_seen.float())
            output_counts.scatter_add_(1, token_ids, is_output.float())
        factor = 1 + repetition * total_counts.sign_()
        logits = torch.where(logits > 0, logits / factor, logits * factor)
        return logits - frequency * output_counts - presence * output_counts.sign()
