"""From the last layer's output to tokens and logprobs, on the device."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from minidsv4.engine.grammar import constrain, row_masks
from minidsv4.engine.penalties import Penalties
from minidsv4.engine.state import DeviceState
from minidsv4.engine.step import Step
from minidsv4.engine.transfer import upload
from minidsv4.kernels.sampling import choose
from minidsv4.model.base import Model

ROWS_AT_ONCE = 256  # bounds the logits held


class Final(NamedTuple):
    """The rows that reached the end of the stack."""

    x: Tensor
    line: Tensor
    position: Tensor

    def take(self, rows: list[int]) -> list["Final"]:
        index = upload(rows, self.x.device)
        return [Final(*(x[part] for x in self)) for part in index.split(ROWS_AT_ONCE)]


class Sampler:
    """Settings are kept by line, since only the device knows which rows are whose."""

    def __init__(self, model: Model[Any], state: DeviceState) -> None:
        self.model, self.state = model, state
        self.settings = torch.zeros(len(state.length), 4, device=state.device)
        self.temperature = self.settings[:, 0]
        self.key = torch.zeros_like(state.length)
        self.penalties = Penalties(state)

    def load(self, step: Step) -> None:
        for span in step.prefills:
            if span.request in step.admitted:
                p = span.request.params
                settings = p.temperature, p.top_k if p.top_k > 0 else np.inf, p.top_p, p.min_p
                self.settings[span.line] = upload(settings, self.state.device, np.float32)
                self.key[span.line].fill_(span.request.key)
                self.penalties.load(span.line, span.request)

    def __call__(self, step: Step, final: Final | None) -> dict[str, Tensor]:
        """Sample, verify and score. `kept` has each span's range in `tokens`, and in the `sampled` logprobs."""
        params = [span.request.params for span in step.spans]
        filters = any(p.temperature and (p.top_k > 0 or p.top_p < 1 or p.min_p) for p in params)
        penalised = self.penalties.used and any(p.penalised for p in params)
        biased = self.penalties.used and any(p.logit_bias for p in params)
        masks = (
            row_masks(step, self.state) if any(span.request.matcher for span in step.spans) else {}
        )
        top = min(max(p.logprobs or 0 for p in params), self.model.vocabulary.size)
        sampled, scored = step.wanted_rows()
        parts: defaultdict[str, list[Tensor]] = defaultdict(list)

        def score(kind: str, logits: Tensor, tokens: Tensor) -> None:
            logprobs = logits.log_softmax(1)
            best = logprobs.topk(top)
            parts[kind].append(
                torch.cat([logprobs.gather(1, tokens[:, None].long()), best.values], 1)
            )
            parts[f"{kind}_top"].append(best.indices)

        for x, line, position in final.take(scored) if final and scored else ():
            score("prompt", self.model.logits(x), self.state.tokens[line, position + 1])
        for part, (x, line, position) in enumerate(
            final.take(sampled) if final and sampled else ()
        ):
            logits = self.model.logits(x)
            allowed = (
                self.penalties.penalise(logits, line, position, step.longest)
                if penalised
                else logits
            )
            allowed = self.penalties.bias(allowed, line) if biased else allowed
            allowed = constrain(allowed, masks, part * ROWS_AT_ONCE) if masks else allowed
            allowed = (
                keep_likeliest(allowed, *self.settings[line].split(1, 1)) if filters else allowed
            )
            chosen = choose(allowed, self.temperature[line], self.key[line], position + 1)
            parts["tokens"].append(self.state.ranks.broadcast(chosen))
            if any(p.logprobs is not None for p in params):
                score("sampled", logits, chosen)
        results = {
            name: torch.cat(part) if len(part) > 1 else part[0] for name, part in parts.items()
        }
        chosen = results.get(
            "tokens", self.key[:1]
        )  # if nothing was sampled, nothing of it is kept
        most = max((span.most for span in step.decodes), default=1)
        return results | {"kept": self.state.accept(chosen, len(step.spans), most)}


def keep_likeliest(
    logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor
) -> Tensor:
    """Top-k, then top-p among those, and min-p. The best token always stays."""
    ranked, order = logits.sort(descending=True, stable=True)
    beyond = torch.arange(logits.shape[1], device=logits.device) >= top_k
    chance = (
        ((ranked - ranked[:, :1]) / temperature.clamp(min=1e-20))
        .masked_fill_(beyond, -torch.inf)
        .softmax(1)
    )
    dropped = (
        beyond
        | ((chance.cumsum(1) - chance >= top_p) & (top_p < 1))
        | (chance < min_p * chance[:, :1])
    )
    dropped[:, 0] = False
    return logits.masked_fill(torch.empty_like(dropped).scatter_(1, order, dropped), -torch.inf)
