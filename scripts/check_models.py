"""What each selector does to a whole model: a language model's loss, a vision model's features.

Needs transformers, and downloads both models. Runs on a GPU if there is one.
"""

from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import click
import numpy as np
import torch
from PIL import Image
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import sparge

DEVICE, DTYPE = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
TOKENS, PATCH, GRID = 8192, 14, (104, 78)
SELECTORS = {
    "MeanSim(topk=0.25)": sparge.MeanSim(topk=0.25),
    "MeanSim(topk=0.25, attention_sink=True)": sparge.MeanSim(topk=0.25, attention_sink=True),
    "Budget(0.25)": sparge.Budget(0.25),
    "Within(0.1)": sparge.Within(0.1),
    "Within(0.05)": sparge.Within(0.05),
    "Within(0.02)": sparge.Within(0.02),
}


def with_selector(run: Callable[[], Any], selector: Any) -> tuple[Any, float | None]:
    """The result with this selector in every layer, and the mean density."""
    with sparge.patch(selector, min_tokens=0) as router:
        return run(), router.report().density


def check_language(text: str) -> None:
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=DTYPE).to(DEVICE)
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :TOKENS]

    def loss() -> float:
        return float(model(ids.to(DEVICE), labels=ids.to(DEVICE), use_cache=False).loss)

    click.echo(f"{name}, {ids.shape[1]} tokens\n{'dense':<42}loss {loss():.4f}")
    for label, selector in SELECTORS.items():
        value, density = with_selector(loss, selector)
        click.echo(f"{label:<42}loss {value:.4f}  density {density:.3f}")


def check_vision(picture: Image.Image) -> None:
    name = "facebook/dinov2-small"
    model = AutoModel.from_pretrained(name, dtype=DTYPE).to(DEVICE)
    pixels = np.asarray(picture.convert("RGB").resize((PATCH * GRID[0], PATCH * GRID[1]))) / 255
    pixels = (pixels - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    batch = torch.tensor(pixels).permute(2, 0, 1)[None].to(DEVICE, DTYPE)

    def features() -> Any:
        return model(batch).last_hidden_state[0].float()

    dense = features()
    click.echo(f"{name}, {len(dense)} tokens")
    for label, selector in SELECTORS.items():
        value, density = with_selector(features, selector)
        cosine = torch.cosine_similarity(value, dense).mean()
        click.echo(f"{label:<42}cosine {cosine:.5f}  density {density:.3f}")


@click.command(help=__doc__)
@click.argument("picture", type=click.Path(exists=True, dir_okay=False))
def main(picture: str) -> None:
    with torch.no_grad():
        check_vision(Image.open(picture))
        check_language("\n".join(topics.values()))


if __name__ == "__main__":
    main()
