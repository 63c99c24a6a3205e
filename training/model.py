"""V4.1 over whole sequences, with masks in place of caches, so that gradients flow.

Streams are [batch · positions, n, d], as the package's operations take them; all else is [batch, positions, ...].
"""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from minidsv4.configs.deepseek import DeepseekV41Config
from minidsv4.kernels.formats import COMPRESSED, INDEX, WINDOW, Format, pack
from minidsv4.kernels.linear import Gating, swiglu
from minidsv4.kernels.streams import Mixer, add_gated, blend, collapse, mixes
from minidsv4.kernels.vectors import Norm, normalize, rotate
from minidsv4.model.deepseek_v41 import layer_frequencies
from minidsv4.model.engram import Hashes
from training.parameters import Kind, Parameters, straight_through

NEVER = -1e30


@dataclass
class Pass:
    """What the layers of one forward pass share."""

    position: Tensor  # [batch, rows]
    window: Tensor  # [batch, rows, keys] which window entries a row reads
    context: Tensor | None = None  # the drafter's: its entries come before the rows' own
    entries: Tensor = field(init=False)
    index_keys: Tensor = field(init=False)
    selected: Tensor = field(init=False)
    candidates: Tensor | None = None
    index_loss: Tensor | float = 0.0
    loads: dict[str, Tensor] = field(
        default_factory=dict
    )  # rows of each expert, by the name of their bias


def best(scores: Tensor, allowed: Tensor, most: int) -> Tensor:
    order = scores.masked_fill(~allowed, -torch.inf).argsort(descending=True, stable=True)
    return torch.zeros_like(allowed).scatter(-1, order[..., :most], True) & allowed


class Model:
    def __init__(self, config: DeepseekV41Config, classes: list[int], device: str) -> None:
        self.c, self.p, self.rounds_caches = config, Parameters(device), False
        table = torch.tensor(classes, device=device)
        layers = range(config.num_hidden_layers + config.num_nextn_predict_layers)
        self.frequencies = [layer_frequencies(config, layer).to(device) for layer in layers]
        self.hashes = {layer: Hashes(config, layer, table) for layer in config.engram_layer_ids}

    def linear(self, x: Tensor, name: str, outputs: int, kind: Kind = "fp8") -> Tensor:
        return F.linear(x, self.p(f"{name}.weight", kind, outputs, x.shape[-1]))

    def norm(self, name: str, width: int) -> Norm:
        return Norm(
            self.p(f"{name}.weight", "bfloat16", width, mean=1, spread=0), self.c.rms_norm_eps
        )

    def normed(self, x: Tensor, name: str) -> Tensor:
        return normalize(x, self.norm(name, x.shape[-1]))

    def turned(
        self, x: Tensor, position: Tensor, layer: int, format: Format | None = None
    ) -> Tensor:
        heads = x.reshape(position.numel(), -1, x.shape[-1]).clone()
        x = rotate(heads, position.flatten(), self.frequencies[layer]).view(x.shape)
        return (
            straight_through(x, pack(x.detach(), format).unpack())
            if format and self.rounds_caches
            else x
        )

    def compress(self, x: Tensor, name: str, layer: int, run: Pass) -> None:
        ratio, D = self.c.ratio(layer), self.c.head_dim
        c = self.linear(x, f"{name}.compressor.wkv", D, "bfloat16").unflatten(1, (-1, ratio))
        if ratio > 1:
            c = c * self.linear(x, f"{name}.compressor.wgate", D, "bfloat16").unflatten(
                1, (-1, ratio)
            ).softmax(2)
        c, start = self.normed(c.sum(2), f"{name}.compressor.norm"), run.position[:, ::ratio]
        key = self.linear(c.detach(), f"{name}.indexer.wk", self.c.index_head_dim, "bfloat16")
        run.entries = self.turned(c, start, layer, COMPRESSED)
        run.index_keys = self.turned(
            self.normed(key, f"{name}.indexer.k_norm"), start, layer, INDEX
        )

    def select(
        self, x: Tensor, qr: Tensor, attention: Tensor, name: str, layer: int, run: Pass
    ) -> None:
        """A choice has no gradient, so the indexer learns to predict the layer's `attention` over all entries."""
        c, heads = self.c, self.c.index_n_heads
        u = self.linear(qr, f"{name}.wq_b", heads * c.index_head_dim).unflatten(2, (heads, -1))
        w = (
            self.linear(x, f"{name}.weights_proj", heads, "bfloat16")
            * (heads * c.index_head_dim) ** -0.5
        )
        products = torch.einsum(
            "bthd,bjd->bthj", self.turned(u, run.position, layer, INDEX), run.index_keys
        )
        scores, entry = (
            (w[..., None] * products.relu()).sum(2),
            torch.arange(run.entries.shape[1], device=x.device),
        )
        count = (run.position[..., None] + 1) // c.ratio(layer)
        visible = entry < count
        wanted = attention.masked_fill(~visible[:, :, None], NEVER).softmax(3).mean(2) * visible
        run.index_loss -= (
            (wanted * scores.masked_fill(~visible, NEVER).log_softmax(2)).sum(2).mean()
        )
        run.selected = best(
            scores, visible if run.candidates is None else visible & run.candidates, c.index_topk
        )
        if layer == c.candidate_source_layer_id:
            size = c.candidate_block_size
            ranked = scores.masked_fill(~visible, -torch.inf).masked_fill(
                entry == count - 1, torch.inf
            )
            blocks = best(
                ranked.unflatten(2, (-1, size)).amax(3),
                visible[..., ::size],
                c.candidate_topk_blocks,
            )
            run.candidates = blocks.repeat_interleave(size, 2)

    def attention(self, x: Tensor, name: str, layer: int, run: Pass) -> Tensor:
        c, H, D = self.c, self.c.num_attention_heads, self.c.head_dim

        def window_entries(x: Tensor, position: Tensor) -> Tensor:
            return self.turned(
                self.normed(self.linear(x, f"{name}.wkv", D), f"{name}.kv_norm"),
                position,
                layer,
                WINDOW,
            )

        qr = self.normed(self.linear(x, f"{name}.wq_a", c.q_lora_rank), f"{name}.q_norm")
        q = (
            self.turned(
                self.linear(qr, f"{name}.wq_b", H * D).unflatten(2, (H, D)), run.position, layer
            )
            * D**-0.5
        )
        keys, reads = window_entries(x, run.position), run.window
        if run.context is not None:
            every = torch.arange(run.context.shape[1], device=x.device).expand(len(x), -1)
            keys = torch.cat([window_entries(run.context, every), keys], 1)
        if layer in c.kv_source_layer_ids:
            self.compress(x, name, layer, run)
        if layer in c.index_source_layer_ids:
            attention = torch.einsum("bthd,bjd->bthj", q.detach(), run.entries.detach())
            self.select(x.detach(), qr.detach(), attention, f"{name}.indexer", layer, run)
        if c.ratio(layer):
            keys, reads = torch.cat([keys, run.entries], 1), torch.cat([reads, run.selected], 2)
        scores = torch.einsum("bthd,bjd->bthj", q, keys).masked_fill(~reads[:, :, None], NEVER)
        sinks = self.p(f"{name}.attn_sink", "float32", H, spread=0)[:, None].expand(*q.shape[:3], 1)
        heads = torch.einsum(
            "bthj,bjd->bthd", torch.cat([scores, sinks], 3).softmax(3)[..., :-1], keys
        )
        groups = self.turned(heads, -run.position, layer).reshape(*x.shape[:2], c.o_groups, -1)
        wo_a = self.p(f"{name}.wo_a.weight", "fp8", c.o_groups * c.o_lora_rank, groups.shape[3])
        inner = torch.einsum("btgi,goi->btgo", groups, wo_a.unflatten(0, (c.o_groups, -1)))
        return self.linear(inner.flatten(2), f"{name}.wo_b", c.hidden_size)

    def experts(self, x: Tensor, name: str, count: int, per_row: int, run: Pass) -> Tensor:
        """Every expert runs on every row, which at this size is faster than sorting the rows."""
        c, d, inner = self.c, self.c.hidden_size, self.c.moe_intermediate_size
        score = F.softplus(self.linear(x, f"{name}.gate", count, "bfloat16")).sqrt()
        merit = score + self.p(f"{name}.gate.bias", "float32", count, spread=0)
        chosen = best(merit, torch.ones_like(merit, dtype=torch.bool), per_row)
        run.loads[f"{name}.gate.bias"] = chosen.sum(0).float()
        weight = score * chosen / (score * chosen).sum(1, keepdim=True) * c.routed_scaling_factor
        routed = [
            F.linear(
                x, self.p(f"{name}.experts.{{}}.{w}.weight", "fp4", count, inner, d).flatten(0, 1)
            )
            for w in ("w1", "w3")
        ]
        shared = [self.linear(x, f"{name}.shared_experts.{w}", inner) for w in ("w1", "w3")]
        hidden, common = (
            swiglu(torch.stack(pair, 2).flatten(1), Gating(c.swiglu_limit))
            for pair in (routed, shared)
        )
        down = self.p(f"{name}.experts.{{}}.w2.weight", "fp4", count, d, inner)
        y = torch.einsum("rei,edi->rd", hidden.unflatten(1, (count, -1)) * weight[..., None], down)
        return y + self.linear(common, f"{name}.shared_experts.w2", d)

    def layer(
        self, X: Tensor, pre: Tensor, name: str, layer: int, routing: tuple[int, int], run: Pass
    ) -> tuple[Tensor, Tensor]:
        c, (_, n, d) = self.c, X.shape
        for part in ("attn", "ffn"):
            # At first each stream mostly keeps to itself.
            start = torch.cat([torch.full((n,), -1.0), torch.zeros(n), 4 * torch.eye(n).flatten()])
            fn = self.p(f"{name}.hc_{part}_fn", "float32", len(start), n * d)
            base = self.p(f"{name}.hc_{part}_base", "float32", len(start), mean=start)
            scale = self.p(f"{name}.hc_{part}_scale", "float32", 3, mean=0.1, spread=0)
            mix = mixes(X, Mixer(fn, base, scale, c.rms_norm_eps, c.hc_eps, c.hc_sinkhorn_iters))
            x = collapse(X, pre, self.norm(f"{name}.{part}_norm", d))
            if part == "attn":
                y = self.attention(x.unflatten(0, run.position.shape), f"{name}.attn", layer, run)
            else:
                y = self.experts(x, f"{name}.ffn", *routing, run)
            X, pre = blend(X, y.view(-1, d), None, mix, None)[0], mix.pre
        return X, pre

    def engram(self, X: Tensor, tokens: Tensor, layer: int) -> Tensor:
        c, (_, n, d), name = self.c, X.shape, f"layers.{layer}.engram"
        size, hashes = c.engram_max_ngram_size, self.hashes[layer]
        rows = hashes(
            F.pad(tokens, (size - 1, 0), value=c.engram_pad_token_id)
            .unfold(1, size, 1)
            .flip(2)
            .flatten(0, 1)
        )
        table = self.p(f"{name}.embed.weight", "table", hashes.rows, c.engram_head_dim, spread=0.02)
        q, k = (
            self.p(f"{name}.{side}_weight", "bfloat16", n, d, mean=1, spread=0) for side in "qk"
        )
        found = self.linear(F.embedding(rows, table).flatten(1), f"{name}.wkv", (n + 1) * d)
        return add_gated(X, found.view(-1, n + 1, d), q * k, c.rms_norm_eps)

    def start(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        embed = self.p("embed.weight", "bfloat16", self.c.vocab_size, self.c.hidden_size, spread=1)
        X = F.embedding(tokens.flatten(), embed)[:, None].repeat(1, self.c.hc_mult, 1)
        return X, torch.eye(1, self.c.hc_mult, device=X.device).expand(len(X), -1)

    def logits(self, h: Tensor, norm: str) -> Tensor:
        return self.linear(self.normed(h, norm), "head", self.c.vocab_size, "bfloat16")

    def __call__(self, tokens: Tensor, replay_start: Tensor) -> tuple[Tensor, Tensor, Pass]:
        """Logits and taps, which hold from each sequence's `replay_start` on."""
        c, (X, pre), taps = self.c, self.start(tokens), []
        position = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
        back = position[..., None] - position[:, None]
        run = Pass(position, (back >= 0) & (back < c.sliding_window))
        for layer in range(c.num_hidden_layers):
            if layer in c.engram_layer_ids:
                X = self.engram(X, tokens, layer)
            if layer in c.dspark_target_layer_ids:
                taps.append(X.mean(1))
            if layer == c.cut + 1:
                run.window = run.window & (position >= replay_start[:, None])[:, None]
            X, pre = self.layer(
                X, pre, f"layers.{layer}", layer, (c.n_routed_experts, c.num_experts_per_tok), run
            )
        logits = self.logits(collapse(X, pre, None), "norm")
        return logits.unflatten(0, tokens.shape), torch.cat(taps, 1).unflatten(0, tokens.shape), run

    def draft(self, tokens: Tensor, taps: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor, Pass]:
        """Logits and confidences [batch, anchors, block] of the drafts after each of the `anchors`' positions.

        Each proposal is made as if those before it had been the sequence's own tokens.
        """
        c, B, last = self.c, self.c.dspark_block_size, f"mtp.{self.c.num_nextn_predict_layers - 1}"
        position = (anchors[..., None] + torch.arange(1, B + 1, device=tokens.device)).flatten(1)
        chain = tokens.gather(1, position).unflatten(1, (-1, B))
        back = anchors.repeat_interleave(B, 1)[..., None] - torch.arange(
            tokens.shape[1], device=tokens.device
        )
        block = torch.arange(position.shape[1], device=tokens.device) // B
        window = torch.cat(
            [
                (back >= 0) & (back < c.sliding_window),
                (block[:, None] == block).expand(len(back), -1, -1),
            ],
            2,
        )
        run = Pass(
            position,
            window,
            self.normed(self.linear(taps, "mtp.0.main_proj", c.hidden_size), "mtp.0.main_norm"),
        )
        X, pre = self.start(F.pad(chain[..., :1], (0, B - 1), value=c.dspark_noise_token_id))
        for i in range(c.num_nextn_predict_layers):
            routing = c.dspark_n_routed_experts, c.dspark_num_experts_per_tok
            X, pre = self.layer(X, pre, f"mtp.{i}", c.num_hidden_layers + i, routing, run)
        h = collapse(X, pre, None).unflatten(0, chain.shape)
        e = F.embedding(
            chain,
            self.p(
                f"{last}.markov_head.embed.weight", "bfloat16", c.vocab_size, c.dspark_markov_rank
            ),
        )
        logits = self.logits(h, f"{last}.norm") + self.linear(
            e, f"{last}.markov_head.head", c.vocab_size, "bfloat16"
        )
        return (
            logits,
            self.linear(torch.cat([h, e], 3), f"{last}.confidence_head.proj", 1, "bfloat16")[
                ..., 0
            ],
            run,
        )
