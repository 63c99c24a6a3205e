"""Trains the model, then its drafter, and exports both.

python -m training.train stories.jsonl FOLDER
"""

import argparse
import json
import random
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from tokenizers import Tokenizer
from torch import Tensor

from minidsv4.configs.deepseek_v41 import DeepseekV41Config
from minidsv4.reference.checkpoint import Checkpoint, read_tensors
from minidsv4.reference.engram import classify_tokens
from training.config import BOS, CONFIG, EOS, PAD, SPECIAL_TOKENS
from training.data import Batch, BatchSampler, as_chats, collate, read_stories, train_tokenizer
from training.model import Auxiliary, Model
from training.parameters import Parameters

ROUNDING_FROM = 0.7  # the share of the model's steps after which weights and caches are rounded
REPLAY_FROM = 0.8  # and after which prompts run under bounded replay
NUM_ANCHORS = 32  # drafts for each sequence in a step
BIAS_UPDATE_RATE = 0.002  # how far a step moves an expert's bias towards an even load


def story_loss(model: Model, batch: Batch, replay: bool) -> tuple[Tensor, Auxiliary]:
    """Cross-entropy after the prompt."""
    replay_start = torch.zeros_like(batch.prompt_lengths)
    if replay:
        replay_start = batch.prompt_lengths - model.config.sliding_window
    output = model(batch.token_ids, replay_start)
    positions = torch.arange(batch.token_ids.shape[1], device=batch.token_ids.device)
    targets = batch.token_ids.masked_fill(positions < batch.prompt_lengths[:, None], PAD)
    logits = output.logits[:, :-1].flatten(0, 1)
    loss = F.cross_entropy(logits, targets[:, 1:].flatten(), ignore_index=PAD)
    return loss, output.auxiliary


def draft_loss(model: Model, batch: Batch) -> tuple[Tensor, Auxiliary]:
    """The DSpark paper's loss.

    It is mostly the distance to the model's distribution, which the confidence head predicts.
    """
    block_size = model.config.dspark_block_size
    token_ids = batch.token_ids
    device = token_ids.device
    with torch.no_grad():
        target = model(token_ids, batch.prompt_lengths - model.config.sliding_window)

    # Anchors lie between the prompt's last token and the last position that a whole block follows.
    seq_lens = (token_ids != PAD).sum(1)
    num_choices = (seq_lens - block_size - batch.prompt_lengths).clamp(min=1)
    draws = torch.rand(len(token_ids), NUM_ANCHORS, device=device)
    anchors = batch.prompt_lengths[:, None] - 1 + (draws * num_choices[:, None]).long()
    draft = model.draft(token_ids, target.taps, anchors)

    sequences = torch.arange(len(token_ids), device=device)[:, None, None]
    offsets = torch.arange(block_size, device=device)
    positions = anchors[..., None] + 1 + offsets  # [batch, anchors, block_size]
    next_ids = token_ids[sequences, positions + 1]
    cross_entropy = F.cross_entropy(draft.logits.movedim(3, 1), next_ids, reduction="none")
    target_probs = target.logits[sequences, positions].softmax(-1)
    distance = (draft.logits.softmax(-1) - target_probs).abs().sum(-1)
    acceptance_rate = 1 - distance.detach() / 2
    confidence_loss = F.binary_cross_entropy_with_logits(
        draft.confidence, acceptance_rate, reduction="none"
    )
    row_losses = 0.1 * cross_entropy + 0.9 * distance + confidence_loss
    row_weights = (-offsets / block_size).exp()
    return (row_losses * row_weights).mean(), draft.auxiliary


def fit(
    model: Model, name: str, steps: int, loss_at: Callable[[float], tuple[Tensor, Auxiliary]]
) -> None:
    """Trains the tensors that are not frozen. `loss_at` takes the share of steps that are done."""
    loss_at(0)  # The first forward pass makes the tensors.
    tensors = model.params.tensors
    trained = [tensor for tensor in tensors.values() if tensor.requires_grad]
    groups = [
        {"params": [tensor for tensor in trained if tensor.dim() == 1], "weight_decay": 0.0},
        {"params": [tensor for tensor in trained if tensor.dim() > 1], "weight_decay": 0.1},
    ]
    optimizer = torch.optim.AdamW(groups, lr=2e-3, betas=(0.9, 0.95), fused=True)
    warmup_steps = 0.05 * steps
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warmup_steps, 1 - step / steps)
    )
    for step in range(steps):
        loss, auxiliary = loss_at(step / steps)
        optimizer.zero_grad()
        (loss + 0.1 * auxiliary.index_loss).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        schedule.step()
        for bias_name, loads in auxiliary.expert_loads.items():
            tensors[bias_name].data += BIAS_UPDATE_RATE * (loads.mean() - loads).sign()
        if step % max(1, steps // 20) == 0:
            print(f"{name} step {step}: loss {loss.item():.3f}", flush=True)


def fit_model(model: Model, sampler: BatchSampler, steps: int) -> None:
    def loss_at(progress: float) -> tuple[Tensor, Auxiliary]:
        model.params.rounding = model.rounds_caches = progress >= ROUNDING_FROM
        return story_loss(model, sampler.draw(openings=True), replay=progress >= REPLAY_FROM)

    fit(model, "model", steps, loss_at)


def fit_drafter(model: Model, sampler: BatchSampler, steps: int) -> None:
    model.params.rounding = model.rounds_caches = True
    model.params.freeze()
    fit(model, "drafter", steps, lambda _: draft_loss(model, sampler.draw(openings=False)))


def save_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    tokenizer.save(str(folder / "tokenizer.json"))
    tokenizer_config = {
        "bos_token": SPECIAL_TOKENS[BOS],
        "eos_token": SPECIAL_TOKENS[EOS],
        "pad_token": SPECIAL_TOKENS[PAD],
        "tokenizer_class": "PreTrainedTokenizerFast",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))


def train(
    corpus: Path,
    folder: Path,
    steps: int,
    draft_steps: int,
    batch: int,
    device: str,
    start: Path | None = None,
) -> Model:
    random.seed(0)
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("high" if device == "cuda" else "highest")
    stories, held_out = read_stories(corpus)
    if start:
        tokenizer = Tokenizer.from_file(str(start / "tokenizer.json"))
    else:
        tokenizer = train_tokenizer(stories, CONFIG["vocab_size"])
    token_classes = classify_tokens(tokenizer)
    config_fields = CONFIG | {
        "vocab_size": len(token_classes),
        "engram_compressed_vocab_size": len(set(token_classes)),
    }
    folder.mkdir(parents=True, exist_ok=True)
    save_tokenizer(tokenizer, folder)
    (folder / "config.json").write_text(json.dumps(config_fields, indent=1))

    config = DeepseekV41Config(**config_fields)
    checkpoint = None
    if start:
        checkpoint = Checkpoint(
            start, config, read_tensors(start), torch.float32, torch.device(device)
        )
    model = Model(config, torch.tensor(token_classes), Parameters(device, checkpoint))
    sampler = BatchSampler(stories, tokenizer, batch, device)
    fit_model(model, sampler, steps)
    fit_drafter(model, sampler, draft_steps)
    if held_out:
        held_out_batch = collate(as_chats(held_out[:256], tokenizer), device)
        with torch.no_grad():
            loss, _ = story_loss(model, held_out_batch, replay=True)
        print(f"held-out loss: {loss:.3f}")
    save_file(model.params.export(), folder / "model.safetensors")
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=1800)
    parser.add_argument("--draft-steps", type=int, default=1200)
    parser.add_argument("--batch", type=int, default=80)
    parser.add_argument("--start", type=Path, help="an exported model to go on from")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    train(**vars(parser.parse_args()))
