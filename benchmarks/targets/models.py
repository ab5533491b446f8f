"""The targets for models."""

from collections.abc import Iterator
from contextlib import nullcontext
from copy import deepcopy
from functools import partial
from importlib.util import find_spec
from itertools import product
from typing import Any

import torch

import sparge
from benchmarks.targets.compare import K, Result, random_qkv, speedup
from sparge._dropin.router import MIN_TOKENS, TOO_SHORT
from sparge.bench.machine import Machine

LAYERS = 30
WAN_1_3B = {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": LAYERS}
LATENTS = 1, 16, 21, 60, 104  # 81 frames of 480 x 832, which are 32,760 tokens


def wan(machine: Machine) -> Iterator[Result]:
    """Random weights, so it says nothing of quality."""
    if find_spec("diffusers") is None:
        raise RuntimeError('The "wan" group needs diffusers. Install sparge\'s "diffusers" extra.')
    from diffusers import WanTransformer3DModel

    from sparge.integrations.diffusers import enable

    torch.manual_seed(0)
    with torch.device("cuda"):
        model = WanTransformer3DModel(**WAN_1_3B).eval()
        inputs = torch.randn(LATENTS), torch.tensor([500]), torch.randn(1, 512, 4096)
    latents, timestep, prompt = (x.bfloat16() if x.is_floating_point() else x for x in inputs)
    for name, weight in model.named_parameters():  # As from_pretrained does in bfloat16
        if not set(name.split(".")) & set(model._keep_in_fp32_modules):
            weight.data = weight.data.bfloat16()

    sparse = deepcopy(model)
    router = enable(sparse, sparge.Budget(0.25))
    models = {"SDPA": model, "ours": sparse}
    with torch.no_grad():
        ms = machine.time({x: partial(f, latents, timestep, prompt) for x, f in models.items()}, 6)
    report = router.report()
    if report.passed_on != {TOO_SHORT: report.sparse}:  # Each layer attends to the prompt too.
        raise RuntimeError(f"Not every layer was sparse. {report}")
    detail = f"{ms['ours']:.0f} against {ms['SDPA']:.0f} ms"
    what = "Wan 1.3B, one pass, 32K, Budget(0.25) / SDPA"
    yield Result(what, ms["SDPA"] / ms["ours"], 1.6, detail)


def patch(machine: Machine) -> Iterator[Result]:
    """The shortest calls that `patch` takes by default must be no slower than SDPA."""
    qkv = random_qkv(MIN_TOKENS)

    def layers(is_causal: bool, blocks: Any = None) -> None:
        with sparge.patch(blocks) if blocks else nullcontext():
            for _ in range(LAYERS):
                torch.nn.functional.scaled_dot_product_attention(*qkv, is_causal=is_causal)

    rules = {"Budget(0.25)": sparge.Budget(0.25), "top-k 0.25": sparge.MeanSim(topk=0.25)}
    for is_causal, (name, blocks) in product((False, True), rules.items()):
        what = f"patch, {LAYERS} calls, {MIN_TOKENS // K}K, {'causal, ' * is_causal}{name} / SDPA"
        calls = partial(layers, is_causal, blocks), partial(layers, is_causal)
        yield speedup(machine, what, *calls, 1)
