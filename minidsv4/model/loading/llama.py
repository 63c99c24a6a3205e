"""Llama's tensors. Ranks share out the heads, the MLP's channels and the vocabulary."""

from torch import Tensor

from minidsv4.configs.llama import GroupedQueryConfig
from minidsv4.model.layers.moe import MoE
from minidsv4.model.layers.rope import llama3_inv_freq, rope_inv_freq, yarn_mscale
from minidsv4.model.llama import MLP, Attention, Block, Llama
from minidsv4.model.loading.base import ModelLoader
from minidsv4.model.loading.weights import WeightLoader, concat_rows, load_vocab


class LlamaLoader(ModelLoader[GroupedQueryConfig]):
    unused_tensors = (r".*\.rotary_emb\.inv_freq", r"lm_head\.weight")  # a tied head may be stored

    def load_model(self, layers: list[Block]) -> Llama:
        config = self.config
        embed, head = load_vocab(self.weights, config, "model.embed_tokens", "lm_head")
        return Llama(
            embed=embed,
            head=head,
            config=config,
            tp=self.weights.tp,
            layers=layers,
            norm=self.weights.rmsnorm("model.norm", config.hidden_size),
        )

    def load_layer(self, layer_id: int) -> Block:
        loader = self.weights.scope(f"model.layers.{layer_id}")
        return Block(
            attn=self.load_attention(loader.scope("self_attn"), layer_id),
            ffn=self.load_ffn(loader.scope("mlp"), layer_id),
            attn_norm=loader.rmsnorm("input_layernorm", self.config.hidden_size),
            ffn_norm=loader.rmsnorm("post_attention_layernorm", self.config.hidden_size),
        )

    def load_attention(self, loader: WeightLoader, layer_id: int) -> Attention:
        config = self.config
        heads = loader.column_parallel()
        q_size = config.num_attention_heads * config.head_dim
        kv_size = config.num_key_value_heads * config.head_dim
        sizes = {"q_proj": q_size, "k_proj": kv_size, "v_proj": kv_size}
        num_rotated = (q_size + kv_size) // loader.tp.world_size

        qkv_proj = heads.linear_unquantized(config.hidden_size, sizes)
        _pair_neighbours(qkv_proj[:num_rotated], config.head_dim)
        qkv_bias = None
        o_bias = None
        if config.attention_bias:
            biases = [heads.float32(f"{name}.bias", size) for name, size in sizes.items()]
            qkv_bias = concat_rows(biases).to(loader.dtype)
            _pair_neighbours(qkv_bias[:num_rotated], config.head_dim)
            o_bias = loader.float32("o_proj.bias", config.hidden_size).to(loader.dtype)
            if loader.tp.rank > 0:  # the all-reduce must count it once
                o_bias.zero_()

        inv_freq = rope_inv_freq(config.head_dim, config.rope_theta, config.yarn)
        if config.llama3:
            inv_freq = llama3_inv_freq(inv_freq, config.llama3)
        return Attention(
            layer_id=layer_id,
            window=config.window(layer_id),
            backend=self.backend,
            tp=loader.tp,
            inv_freq=inv_freq.to(loader.device),
            mscale=yarn_mscale(config.yarn),
            qkv_proj=qkv_proj,
            qkv_bias=qkv_bias,
            o_proj=loader.row_parallel().linear_unquantized(q_size, {"o_proj": config.hidden_size}),
            o_bias=o_bias,
            attn_sink=None,
        )

    def load_ffn(self, loader: WeightLoader, layer_id: int) -> MLP | MoE:
        hidden_size = self.config.hidden_size
        intermediate_size = self.config.intermediate_size
        gate_and_up = {"gate_proj": intermediate_size, "up_proj": intermediate_size}
        gate_up_proj = loader.column_parallel().linear_unquantized(
            hidden_size, gate_and_up, interleave=True
        )
        down_proj = loader.row_parallel().linear_unquantized(
            intermediate_size, {"down_proj": hidden_size}
        )
        return MLP(gate_up_proj, down_proj, loader.tp)


def _pair_neighbours(rows: Tensor, head_dim: int) -> None:
    """Reorder each head's rows in place, from the checkpoint's rotary pairs to the kernels'.

    The checkpoint pairs channel i with i + head_dim / 2, and the kernels pair 2i with 2i + 1.
    Queries and keys are reordered alike, so no score changes.
    """
    halves = rows.unflatten(0, (-1, 2, head_dim // 2))
    rows.copy_(halves.transpose(1, 2).flatten(0, 2))
