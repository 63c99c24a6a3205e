"""Trains the model, then its drafter, and exports both: python -m training.train stories.jsonl FOLDER"""

import argparse
import json
import random
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from torch import Tensor

from minidsv4.configs.deepseek import DeepseekV41Config
from minidsv4.kernels import dispatch
from minidsv4.model.engram import classes_of_tokens
from training.config import CONFIG, PAD, SPECIAL_TOKENS
from training.data import Batches, as_chats, batch_of, read_stories, train_tokenizer
from training.model import Model, Pass

ROUNDED_FROM, REPLAYED_FROM = 0.7, 0.8  # shares of the model's steps
ANCHORS = 32  # drafts for each sequence in a step
BALANCING = 0.002  # how far a step moves an expert's bias towards an even load


def story_loss(
    model: Model, tokens: Tensor, prompt_length: Tensor, replays: bool
) -> tuple[Tensor, Pass]:
    """Cross-entropy after the prompt."""
    logits, _, run = model(tokens, (prompt_length - model.c.sliding_window) * replays)
    targets = tokens.masked_fill(run.position < prompt_length[:, None], PAD)[:, 1:]
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), targets.flatten(), ignore_index=PAD), run


def draft_loss(model: Model, tokens: Tensor, prompt_length: Tensor) -> tuple[Tensor, Pass]:
    """The DSpark paper's: mostly the distance to the model's distribution, and the confidence that predicts it."""
    B, k = model.c.dspark_block_size, torch.arange(model.c.dspark_block_size, device=tokens.device)
    with torch.no_grad():
        own, taps, _ = model(tokens, prompt_length - model.c.sliding_window)
    choices = ((tokens != PAD).sum(1) - B - prompt_length).clamp(min=1)[:, None]
    anchors = (
        prompt_length[:, None]
        - 1
        + (torch.rand(len(tokens), ANCHORS, device=tokens.device) * choices).long()
    )
    logits, confidence, run = model.draft(tokens, taps, anchors)
    sequence, position = (
        torch.arange(len(tokens), device=tokens.device)[:, None, None],
        anchors[..., None] + 1 + k,
    )
    entropy = F.cross_entropy(
        logits.movedim(3, 1), tokens[sequence, position + 1], reduction="none"
    )
    distance = (logits.softmax(3) - own[sequence, position].softmax(3)).abs().sum(3)
    doubt = F.binary_cross_entropy_with_logits(
        confidence, 1 - distance.detach() / 2, reduction="none"
    )
    return ((0.1 * entropy + 0.9 * distance + doubt) * (-k / B).exp()).mean(), run


def fit(
    model: Model, name: str, steps: int, loss_at: Callable[[float], tuple[Tensor, Pass]]
) -> None:
    """Trains the tensors that are not frozen. `loss_at` takes the share of the steps that is done."""
    loss_at(0)  # makes the tensors
    values = model.p.values
    trained = [value for value in values.values() if value.requires_grad]
    groups = [
        {"params": [x for x in trained if (x.dim() > 1) == decays], "weight_decay": 0.1 * decays}
        for decays in (0, 1)
    ]
    optimizer = torch.optim.AdamW(groups, lr=2e-3, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (0.05 * steps), 1 - step / steps)
    )
    for step in range(steps):
        loss, run = loss_at(step / steps)
        optimizer.zero_grad()
        (loss + 0.1 * run.index_loss).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        schedule.step()
        for bias, load in run.loads.items():
            values[bias].data += BALANCING * (load.mean() - load).sign()
        if step % max(1, steps // 20) == 0:
            print(f"{name} step {step}: loss {loss.item():.3f}", flush=True)


def fit_both(model: Model, batches: Batches, steps: int, draft_steps: int) -> None:
    def model_loss(done: float) -> tuple[Tensor, Pass]:
        model.p.rounded = model.rounds_caches = done >= ROUNDED_FROM
        return story_loss(model, *batches.draw(openings=True), replays=done >= REPLAYED_FROM)

    fit(model, "model", steps, model_loss)
    model.p.rounded = model.rounds_caches = True
    model.p.freeze()
    fit(model, "drafter", draft_steps, lambda _: draft_loss(model, *batches.draw(openings=False)))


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
    tokenizer = (
        Tokenizer.from_file(f"{start}/tokenizer.json")
        if start
        else train_tokenizer(stories, CONFIG["vocab_size"])
    )
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    names = dict(zip(["bos_token", "eos_token", "pad_token"], SPECIAL_TOKENS, strict=False))
    (folder / "tokenizer_config.json").write_text(
        json.dumps(names | {"tokenizer_class": "PreTrainedTokenizerFast"})
    )
    classes = classes_of_tokens(folder / "tokenizer.json")
    config = CONFIG | {"vocab_size": len(classes), "engram_compressed_vocab_size": max(classes) + 1}
    (folder / "config.json").write_text(json.dumps(config, indent=1))

    model = Model(DeepseekV41Config(**config), classes, device)
    model.p.earlier = load_file(start / "model.safetensors") if start else {}
    with mock.patch.object(
        dispatch, "runs_kernels", lambda x: False
    ):  # the kernels have no gradients
        fit_both(model, Batches(stories, tokenizer, batch, device), steps, draft_steps)
        if held_out:
            with torch.no_grad():
                loss, _ = story_loss(
                    model, *batch_of(as_chats(held_out[:256], tokenizer), device), replays=True
                )
            print(f"held-out loss: {loss:.3f}")
    save_file(model.p.export(), folder / "model.safetensors")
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
