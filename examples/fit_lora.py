"""Fits a LoRA so that a language model with sparse attention predicts as its dense self does.

    pip install "sparge[transformers]" peft
    python examples/fit_lora.py

The text is the Python language reference, which ships with Python. Its end is held out.
"""

from collections.abc import Sequence
from pydoc_data.topics import topics
from typing import Any

import click
import peft
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import sparge

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HELD_OUT = 4  # Pieces of text
COMPARED = 256  # The last tokens of a piece, which have the most keys to lose


def divergence(model: Any, tokens: Tensor, blocks: Any) -> Tensor:
    """KL(dense || sparse with the LoRA) of the next token, in nats."""

    def log_chances() -> Tensor:
        with torch.autocast(DEVICE, enabled=DEVICE == "cuda", dtype=torch.bfloat16):
            logits = model(tokens[None], logits_to_keep=COMPARED, use_cache=False).logits
        return logits[0].float().log_softmax(1)

    with torch.no_grad(), model.disable_adapter():
        dense = log_chances()
    with sparge.patch(blocks, min_tokens=0, train=True):
        sparse = log_chances()
    return torch.nn.functional.kl_div(sparse, dense, reduction="batchmean", log_target=True)


@torch.no_grad()
def mean_divergence(model: Any, pieces: Sequence[Tensor], blocks: Any) -> float:
    return sum(float(divergence(model, x, blocks)) for x in pieces) / len(pieces)


@click.command(context_settings={"show_default": True})
@click.option("--model", "name", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="Or a folder.")
@click.option("--tokens", type=click.IntRange(min=2), default=1024, help="In a piece of text.")
@click.option("--density", type=float, default=0.3, help="The share of the blocks to compute.")
@click.option("--steps", type=click.IntRange(min=1), default=40)
@click.option("--learning-rate", type=float, default=1e-3)
def main(name: str, tokens: int, density: float, steps: int, learning_rate: float) -> None:
    """The exit status is 1 unless the divergence on the held-out text falls."""
    torch.manual_seed(0)
    encoded = AutoTokenizer.from_pretrained(name)("\n".join(topics.values()), verbose=False)
    pieces = torch.tensor(encoded.input_ids, device=DEVICE).split(tokens)[:-1]
    if len(pieces) <= HELD_OUT:
        raise click.UsageError(f"The text has only {len(pieces)} pieces of {tokens} tokens.")
    training, held_out = pieces[:-HELD_OUT], pieces[-HELD_OUT:]

    base = AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="sdpa"
    )
    lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "k_proj", "v_proj"])
    model = peft.get_peft_model(base, lora).to(DEVICE)
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], learning_rate)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    blocks = sparge.Budget(density, dense_last_queries=0)

    before = mean_divergence(model, held_out, blocks)
    for step in range(steps):
        loss = divergence(model, training[int(torch.randint(len(training), ()))], blocks)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        click.echo(f"step {step + 1:3}  KL {loss.item():.4f}")
    after = mean_divergence(model, held_out, blocks)
    click.echo(f"On held-out text, the KL divergence went from {before:.4f} to {after:.4f}.")
    if not after < before:
        raise click.ClickException("It did not fall.")


if __name__ == "__main__":
    main()
