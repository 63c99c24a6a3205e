"""The small model: every feature of V4.1, in about 11 MB. A story is far longer than its window."""

from typing import Any

SPECIAL_TOKENS = [
    "<｜begin▁of▁sentence｜>",
    "<｜end▁of▁sentence｜>",
    "<｜▁pad▁｜>",
    "<｜User｜>",
    "<｜Assistant｜>",
    "<think>",
    "</think>",
    "｜DSML｜",
    "<｜System｜>",
    "<｜latest_reminder｜>",
    "<｜place▁holder▁no▁0｜>",
]
BOS = SPECIAL_TOKENS.index("<｜begin▁of▁sentence｜>")
EOS = SPECIAL_TOKENS.index("<｜end▁of▁sentence｜>")
PAD = SPECIAL_TOKENS.index("<｜▁pad▁｜>")
NOISE = SPECIAL_TOKENS.index("<｜place▁holder▁no▁0｜>")

# The tokenizer decides `vocab_size` and `engram_compressed_vocab_size`.
CONFIG: dict[str, Any] = dict(
    model_type="deepseek_v41",
    eos_token_id=EOS,
    quantization_config=dict(weight_block_size=[32, 32]),
    default_temperature=0.5,  # At 1, so small a model makes up words.
    vocab_size=2048,
    hidden_size=256,
    num_hidden_layers=8,
    max_position_embeddings=4096,
    rms_norm_eps=1e-20,
    # Attention
    num_attention_heads=4,
    head_dim=64,
    qk_rope_head_dim=16,
    q_lora_rank=128,
    o_lora_rank=64,
    o_groups=2,
    sliding_window=16,
    compress_ratios=[0, 2, 2, 1, 1, 1, 1, 1],
    kv_source_layer_ids=[1, 3],
    compress_rope_theta=160000,
    rope_scaling=dict(factor=16, original_max_position_embeddings=256),
    # Selection
    index_source_layer_ids=[1, 3, 5],
    index_n_heads=4,
    index_head_dim=32,
    index_topk=24,
    candidate_source_layer_id=3,
    candidate_topk_blocks=12,
    candidate_block_size=4,
    # Experts
    moe_intermediate_size=128,
    n_routed_experts=8,
    num_experts_per_tok=2,
    norm_topk_prob=True,
    routed_scaling_factor=1.5,
    swiglu_limit=10.0,
    # Hyper-connections
    hc_mult=4,
    hc_sinkhorn_iters=4,
    hc_eps=1e-6,
    # Engram
    engram_layer_ids=[1],
    engram_num_embeddings=[16024],
    engram_max_ngram_size=3,
    engram_n_heads=2,
    engram_vocab_size=4000,
    engram_head_dim=32,
    engram_pad_token_id=PAD,
    # DSpark
    num_nextn_predict_layers=1,
    dspark_block_size=5,
    dspark_noise_token_id=NOISE,
    dspark_markov_rank=64,
    dspark_target_layer_ids=[5, 6, 7],
    dspark_n_routed_experts=8,
    dspark_num_experts_per_tok=2,
)
