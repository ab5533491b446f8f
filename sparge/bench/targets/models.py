"""The target for a whole model."""

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import sparge
from sparge.bench.machine import Machine
from sparge.bench.targets.compare import Result
from sparge.bench.timing import Call

WAN_1_3B = {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": 30}
LATENTS = 1, 16, 21, 60, 104  # 81 frames of 480 x 832, which are 32,760 tokens


def wan(machine: Machine) -> Iterator[Result]:
    """Random weights, so it says nothing of quality."""
    if find_spec("diffusers") is None:
        raise RuntimeError('The "wan" group needs diffusers. Install sparge\'s "diffusers" extra.')
    import torch
    from diffusers import WanTransformer3DModel

    from sparge.integrations.diffusers import disable, enable

    torch.manual_seed(0)
    with torch.device("cuda"):
        model = WanTransformer3DModel(**WAN_1_3B).eval()
        inputs = torch.randn(LATENTS), torch.tensor([500]), torch.randn(1, 512, 4096)
    latents, timestep, prompt = (x.bfloat16() if x.is_floating_point() else x for x in inputs)
    for name, weight in model.named_parameters():  # As from_pretrained does in bfloat16
        if not set(name.split(".")) & set(model._keep_in_fp32_modules):
            weight.data = weight.data.bfloat16()

    @torch.no_grad()
    def forward(blocks: Any) -> None:
        router = blocks and enable(model, blocks)
        model(latents, timestep, prompt)
        disable(model)
        if router and router.report().sparse != WAN_1_3B["num_layers"]:
            raise RuntimeError(f"Not every layer was sparse. {router.report()}")

    calls: dict[str, Call] = {
        "SDPA": partial(forward, None),
        "ours": partial(forward, sparge.Budget(0.25)),
    }
    ms = machine.time(calls, 4)
    detail = f"{ms['ours']:.0f} against {ms['SDPA']:.0f} ms"
    yield Result(
        "Wan 1.3B, one pass, 32K, Budget(0.25) / SDPA", ms["SDPA"] / ms["ours"], 1.6, detail
    )
