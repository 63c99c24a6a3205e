"""The benchmark models. Most of DeepSeek's have 64 routed experts and small Engram tables.

They then fit 80 GB. Every other dimension and format is the release's, so one token reads as many
bytes as there.
"""

import json
from pathlib import Path
from typing import Any

# Of every engine and server that the benchmark starts.
BENCH_OPTIONS: dict[str, Any] = dict(load_format="dummy", speculative="off")

FLASH: dict[str, Any] = dict(
    model_type="deepseek_v41",
    eos_token_id=1,
    quantization_config=dict(weight_block_size=[32, 32]),
    vocab_size=129280,
    hidden_size=5120,
    num_hidden_layers=40,
    max_position_embeddings=1 << 20,
    rms_norm_eps=1e-20,
    num_attention_heads=64,
    head_dim=512,
    qk_rope_head_dim=64,
    q_lora_rank=1280,
    o_lora_rank=1024,
    o_groups=8,
    sliding_window=128,
    compress_ratios=[0] * 2 + [2] * 18 + [1] * 20,
    kv_source_layer_ids=[2, 8, 14, 20],
    compress_rope_theta=160000,
    rope_scaling=dict(factor=16, original_max_position_embeddings=65536),
    index_source_layer_ids=[2, 8, 14, 20, 24, 28, 32, 36],
    index_n_heads=32,
    index_head_dim=128,
    index_topk=512,
    candidate_source_layer_id=20,
    candidate_topk_blocks=2048,
    candidate_block_size=8,
    moe_intermediate_size=2304,
    n_routed_experts=64,
    num_experts_per_tok=6,
    norm_topk_prob=True,
    routed_scaling_factor=1.5,
    swiglu_limit=10.0,
    hc_mult=4,
    hc_sinkhorn_iters=20,
    hc_eps=1e-6,
    engram_layer_ids=[1, 14],
    engram_num_embeddings=[2403994, 2410706],
    engram_max_ngram_size=4,
    engram_n_heads=8,
    engram_vocab_size=100000,
    engram_head_dim=256,
    engram_pad_token_id=2,
    engram_compressed_vocab_size=99092,
    num_nextn_predict_layers=3,
    dspark_block_size=5,
    dspark_noise_token_id=128799,
    dspark_markov_rank=256,
    dspark_target_layer_ids=[37, 38, 39],
    dspark_n_routed_experts=64,
    dspark_num_experts_per_tok=3,
)

# The release's 384 experts, in as many layers as fit.
FULL_WIDTH = FLASH | dict(
    n_routed_experts=384,
    num_hidden_layers=8,
    compress_ratios=[0, 0, 2, 2, 1, 1, 1, 1],
    kv_source_layer_ids=[2, 4],
    index_source_layer_ids=[2, 4, 6],
    candidate_source_layer_id=4,
    engram_layer_ids=[1],
    engram_num_embeddings=[2403994],
    num_nextn_predict_layers=0,
    dspark_target_layer_ids=[],
)

# Engram tables of 33 GiB, which go to host memory.
LARGE_TABLES = FLASH | dict(engram_vocab_size=2_800_000, engram_num_embeddings=[67204742, 67213416])

# Experts of 112 GiB: as many as the engine keeps in a host of 125 GiB without swapping them.
HOST_EXPERTS = FLASH | dict(n_routed_experts=160)

# Engram tables of 4 GiB, which are quickly written to a disk.
DISK_TABLES = FLASH | dict(engram_vocab_size=340_000, engram_num_embeddings=[8163004, 8170890])

V4_FLASH: dict[str, Any] = dict(
    model_type="deepseek_v4",
    eos_token_id=1,
    quantization_config=dict(weight_block_size=[128, 128]),
    vocab_size=129280,
    hidden_size=4096,
    num_hidden_layers=43,
    max_position_embeddings=1 << 20,
    rms_norm_eps=1e-6,
    num_attention_heads=64,
    head_dim=512,
    qk_rope_head_dim=64,
    q_lora_rank=1024,
    o_lora_rank=1024,
    o_groups=8,
    sliding_window=128,
    compress_ratios=[0, 0] + [4, 128] * 20 + [4, 0, 0, 0],
    compress_rope_theta=160000,
    rope_scaling=dict(factor=16, original_max_position_embeddings=65536),
    index_n_heads=64,
    index_head_dim=128,
    index_topk=512,
    moe_intermediate_size=2048,
    n_routed_experts=64,
    num_experts_per_tok=6,
    num_hash_layers=3,
    routed_scaling_factor=1.5,
    swiglu_limit=10.0,
    hc_mult=4,
    hc_sinkhorn_iters=20,
    hc_eps=1e-6,
    dspark_block_size=5,
    dspark_noise_token_id=128799,
    dspark_markov_rank=256,
    dspark_target_layer_ids=[40, 41, 42],
)

GPT_OSS_20B: dict[str, Any] = dict(
    model_type="gpt_oss",
    eos_token_id=200002,
    quantization_config=dict(quant_method="mxfp4"),
    vocab_size=201088,
    hidden_size=2880,
    num_hidden_layers=24,
    max_position_embeddings=131072,
    rms_norm_eps=1e-5,
    num_attention_heads=64,
    num_key_value_heads=8,
    head_dim=64,
    sliding_window=128,
    layer_types=["sliding_attention", "full_attention"] * 12,
    rope_theta=150000,
    rope_scaling=dict(
        rope_type="yarn", factor=32.0, original_max_position_embeddings=4096, truncate=False
    ),
    intermediate_size=2880,
    num_local_experts=32,
    num_experts_per_tok=4,
)

GPT_OSS_120B = GPT_OSS_20B | dict(
    num_hidden_layers=36,
    layer_types=["sliding_attention", "full_attention"] * 18,
    num_local_experts=128,
)

GEOMETRIES = {
    "flash": FLASH,
    "flash-384": FULL_WIDTH,
    "flash-engram": LARGE_TABLES,
    "flash-160": HOST_EXPERTS,
    "flash-disk": DISK_TABLES,
    "v4-flash": V4_FLASH,
    "v4-flash-256": V4_FLASH | dict(n_routed_experts=256),
    "gpt-oss-20b": GPT_OSS_20B,
    "gpt-oss-120b": GPT_OSS_120B,
}


def write_config(name: str, folder: Path, **changes: Any) -> str:
    """A folder that `--load-format dummy` can serve."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(GEOMETRIES[name] | changes))
    return str(folder)
