"""Engram's weights, and the constants of its hash, which the checkpoint does not store."""

import itertools
import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from tokenizers import Tokenizer, normalizers
from torch import Tensor

from minidsv4.configs.deepseek_v41 import DeepseekV41Config
from minidsv4.errors import StartupError
from minidsv4.kernels.host_memory import host_tensor
from minidsv4.kernels.ops.quantization import MXFP8, QuantizedTensor
from minidsv4.model.layers.engram import DiskEngram, Engram, NgramHash
from minidsv4.model.loading.weights import Shard, WeightLoader
from minidsv4.offload.disk_table import DiskTable

EngramMemory = Literal["gpu", "host", "disk"]


def classify_tokens(tokenizer_file: Path) -> list[int]:
    """Each token's class. Tokens that differ only in case, accents or white space share one."""
    try:
        tokenizer = Tokenizer.from_str(tokenizer_file.read_text("utf-8-sig"))
    except Exception as error:  # the library raises nothing more specific
        raise StartupError(
            f"Engram needs the tokenizer, but {tokenizer_file} cannot be read: {error}"
        ) from None
    fold = normalizers.Sequence(
        [normalizers.NFKC(), normalizers.NFD(), normalizers.StripAccents(), normalizers.Lowercase()]
    )
    strip = normalizers.Strip()

    def class_key(token_id: int, text: str) -> str:
        if "\ufffd" in text:  # a part of a character
            return str(tokenizer.id_to_token(token_id))
        folded = re.sub(r"[ \t\r\n]+", " ", fold.normalize_str(text))
        if folded == " ":
            return folded
        return strip.normalize_str(folded) or text

    single_tokens = [[token_id] for token_id in range(tokenizer.get_vocab_size())]
    texts = tokenizer.decode_batch(single_tokens, skip_special_tokens=False)
    class_of_key: dict[str, int] = {}
    keys = itertools.starmap(class_key, enumerate(texts))
    return [class_of_key.setdefault(key, len(class_of_key)) for key in keys]


def load_token_classes(
    loader: WeightLoader, config: DeepseekV41Config, tokenizer_folder: Path
) -> Tensor:
    num_classes = config.engram_compressed_vocab_size
    if loader.is_random:
        classes = [token_id % num_classes for token_id in range(config.vocab_size)]
    else:
        classes = classify_tokens(tokenizer_folder / "tokenizer.json")
        if max(classes) + 1 != num_classes:
            raise StartupError(
                f"the tokenizer gives Engram {max(classes) + 1} token classes, "
                f"the config {num_classes}"
            )
    # Ids that the tokenizer lacks count as padding, and so does -1, which indexes the last.
    num_padding = max(0, config.vocab_size - len(classes)) + 1
    classes += [classes[config.engram_pad_token_id]] * num_padding
    return torch.tensor(classes, device=loader.device)


def hash_multipliers(config: DeepseekV41Config, layer_id: int) -> list[int]:
    """Odd, and small enough that no product with a class overflows int64."""
    bound = (2**63 - 1) // config.engram_compressed_vocab_size // 2
    generator = np.random.default_rng(10007 * layer_id)
    draws = generator.integers(0, bound, config.engram_max_ngram_size, dtype=np.int64)
    return [2 * int(draw) + 1 for draw in draws]


def column_primes(config: DeepseekV41Config, layer_id: int) -> list[int]:
    """The sizes of the layer's columns. All layers' columns take successive primes."""
    first = config.engram_layer_ids.index(layer_id) * config.engram_num_columns
    primes = (
        n
        for n in itertools.count(max(config.engram_vocab_size, 2))
        if all(n % factor for factor in range(2, math.isqrt(n) + 1))
    )
    return list(itertools.islice(primes, first, first + config.engram_num_columns))


def create_hash(
    config: DeepseekV41Config, layer_id: int, token_classes: Tensor, columns: range
) -> NgramHash:
    """For a table that has only these `columns`."""
    all_primes = column_primes(config, layer_id)
    primes = [all_primes[column] for column in columns]
    as_tensor = token_classes.new_tensor
    return NgramHash(
        token_classes=token_classes,
        multipliers=as_tensor(hash_multipliers(config, layer_id)),
        ngram_of_column=as_tensor([column // config.engram_n_heads for column in columns]),
        primes=as_tensor(primes),
        offsets=as_tensor([0, *itertools.accumulate(primes[:-1])]),
    )


def load_engram(
    loader: WeightLoader,
    config: DeepseekV41Config,
    layer_id: int,
    token_classes: Tensor,
    memory: EngramMemory,
    max_rows: int,
) -> Engram:
    primes = column_primes(config, layer_id)
    total_rows = sum(primes)
    if total_rows != config.engram_num_embeddings[config.engram_layer_ids.index(layer_id)]:
        raise StartupError(f"engram_num_embeddings of layer {layer_id} should be {total_rows}")

    columns = loader.tp.shard(len(primes))
    rows = range(sum(primes[: columns.start]), sum(primes[: columns.stop]))
    width = config.engram_head_dim
    table_loader = replace(loader, shard=Shard(0, rows, total_rows))
    # Warm-up runs a step of two rows, however small the largest is.
    num_rows = max(max_rows, 2) * len(columns) if memory == "disk" else len(rows)
    if memory == "gpu":
        table = QuantizedTensor.empty((num_rows, width), MXFP8, loader.dtype, loader.device)
    else:
        data = host_tensor(num_rows, width, torch.uint8, loader.device)
        scale = host_tensor(num_rows, width // MXFP8.block_size, torch.uint8, loader.device)
        table = QuantizedTensor(data, scale, MXFP8)

    key_and_value_size = (config.hc_mult + 1) * config.hidden_size
    q_weight = loader.float32("q_weight", config.hc_mult, config.hidden_size, mean=1)
    k_weight = loader.float32("k_weight", config.hc_mult, config.hidden_size, mean=1)
    engram = Engram(
        hash=create_hash(config, layer_id, token_classes, columns),
        table=table,
        wkv=loader.row_parallel().linear(len(primes) * width, {"wkv": key_and_value_size}),
        qk_weight=q_weight.mul_(k_weight),  # in place, for the same reason as in `concat_rows`
        eps=config.rms_norm_eps,
        dtype=loader.dtype,
        tp=loader.tp,
    )
    if memory == "disk":
        disk_table = DiskTable(table_loader.map_rows("embed", total_rows, width))
        return DiskEngram(**vars(engram), disk_table=disk_table, is_after_cut=layer_id > config.cut)
    table_loader.read_rows_into(table, "embed", total_rows)
    return engram
