"""The three penalties and `logit_bias`.

A row's counts come from the tokens on the device up to its own position, proposals included. So they need
no wait for the host, nothing to undo after a rejection, and give the same text with and without speculation.
"""

import numpy as np
import torch
from torch import Tensor

from minidsv4.configs.sampling import MAX_BIASES
from minidsv4.engine.request import Request
from minidsv4.engine.state import DeviceState
from minidsv4.engine.transfer import upload

POSITIONS_AT_ONCE = 1 << 15  # bounds the temporaries of a long context


class Penalties:
    def __init__(self, state: DeviceState) -> None:
        self.state, lines = state, len(state.length)
        self.settings = torch.zeros(
            lines, 4, device=state.device
        )  # as in `load`; zeros change nothing
        self.biases = torch.zeros(
            lines, 2, MAX_BIASES, device=state.device
        )  # tokens, then their biases
        self.used: set[int] = set()  # the lines that are not zero

    def load(self, line: int, request: Request) -> None:
        p = request.params
        if p.penalised or p.logit_bias:
            settings = (
                p.presence_penalty,
                p.frequency_penalty,
                p.repetition_penalty - 1,
                request.prompt_length,
            )
            biases = np.zeros(self.biases.shape[1:])
            biases[:, : len(p.logit_bias)] = list(p.logit_bias), list(p.logit_bias.values())
            self.settings[line] = upload(settings, self.state.device, np.float32)
            self.biases[line] = upload(biases, self.state.device, np.float32)
            self.used.add(line)
        elif line in self.used:
            self.settings[line].zero_()
            self.biases[line].zero_()
            self.used.remove(line)

    def bias(self, logits: Tensor, line: Tensor) -> Tensor:
        tokens, biases = self.biases[line].unbind(1)
        return logits.scatter_add(1, tokens.long(), biases.to(logits.dtype))

    def penalise(self, logits: Tensor, line: Tensor, position: Tensor, longest: int) -> Tensor:
        """Presence and frequency count the output, as OpenAI's do; repetition also the prompt, as transformers'."""
        presence, frequency, repetition, prompt_length = self.settings[line].split(1, 1)
        seen, generated = torch.zeros(2, *logits.shape, device=logits.device)
        for start in range(0, longest, POSITIONS_AT_ONCE):
            tokens = self.state.tokens[line, start : min(start + POSITIONS_AT_ONCE, longest)].long()
            place = torch.arange(start, start + tokens.shape[1], device=logits.device)
            earlier = place <= position[:, None]
            seen.scatter_add_(1, tokens, earlier.float())
            generated.scatter_add_(1, tokens, (earlier & (place >= prompt_length)).float())
        factor = 1 + repetition * seen.sign_()
        logits = torch.where(logits > 0, logits / factor, logits * factor)
        return logits - frequency * generated - presence * generated.sign()
