"""Cuts a Llama checkpoint to its first layers and first tokens, for a machine that cannot get it.

python benchmarks/cut_llama.py HuggingFaceTB/SmolLM2-135M-Instruct smol-cut

The cut has real weights, with their outliers, but is no language model: its loss means nothing.
"""

import argparse
import json
import re
from pathlib import Path

from safetensors.torch import save_file

from minidsv4.configs.hub import SMALL_FILES, WEIGHT_FILES, locate
from minidsv4.model.loading.sources import SafetensorsFolder

VOCABULARY_TENSORS = ("model.embed_tokens.weight", "lm_head.weight")


def cut_weights(source: Path, target: Path, num_layers: int, vocab_size: int) -> None:
    weights = SafetensorsFolder(source)
    kept = {}
    for name in weights:
        layer = re.match(r"model\.layers\.(\d+)\.", name)
        if name in VOCABULARY_TENSORS:
            kept[name] = weights[name][:vocab_size]
        elif not layer or int(layer[1]) < num_layers:
            kept[name] = weights[name]
    save_file(kept, target / "model.safetensors")


def cut_tokenizer(source: Path, target: Path, vocab_size: int) -> None:
    """BPE numbers its tokens in the order of their merges, so the first ones spell any text."""
    tokenizer = json.loads((source / "tokenizer.json").read_text())
    bpe = tokenizer["model"]
    vocab = {token: index for token, index in bpe["vocab"].items() if index < vocab_size}
    pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in bpe["merges"]]
    bpe["vocab"] = vocab
    bpe["merges"] = [pair for pair in pairs if {*pair, "".join(pair)} <= vocab.keys()]
    (target / "tokenizer.json").write_text(json.dumps(tokenizer))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model", help="a folder or a Hugging Face id")
    parser.add_argument("target", type=Path)
    parser.add_argument("--layers", type=int, default=1)
    parser.add_argument("--vocab-size", type=int, default=3072)
    args = parser.parse_args()

    source = locate(args.model, SMALL_FILES + WEIGHT_FILES)
    args.target.mkdir(parents=True, exist_ok=True)
    config = json.loads((source / "config.json").read_text())
    config |= dict(num_hidden_layers=args.layers, vocab_size=args.vocab_size)
    (args.target / "config.json").write_text(json.dumps(config))
    cut_weights(source, args.target, args.layers, args.vocab_size)
    cut_tokenizer(source, args.target, args.vocab_size)


if __name__ == "__main__":
    main()
