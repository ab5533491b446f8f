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
import sparge.integrations
from benchmarks.targets.compare import Figure, K, Result, random_qkv, speedup
from sparge._dropin.router import MIN_TOKENS, TOO_SHORT
from sparge.bench.machine import Machine
from sparge.bench.timing import Call

LAYERS = 30
WAN_1_3B = {"num_attention_heads": 12, "ffn_dim": 8960, "num_layers": LAYERS}
WAN_14B_BLOCK = {"num_attention_heads": 40, "ffn_dim": 13824, "num_layers": 1}
LATENTS_480P = 1, 16, 21, 60, 104  # 81 frames of 480 x 832, which are 32,760 tokens
LATENTS_720P = 1, 16, 21, 90, 160  # 81 frames of 720 x 1280, which are 75,600 tokens
SPEEDUPS = {0.25: 1.6, 1 / 16: 1.85}  # For each density


def _wan(machine: Machine, config: dict[str, int], shape: tuple[int, ...]) -> tuple[Any, Any]:
    """A model and its inputs. The weights are random, so they say nothing of quality."""
    if find_spec("diffusers") is None:
        raise RuntimeError('This group needs diffusers. Install sparge\'s "diffusers" extra.')
    from diffusers import WanTransformer3DModel

    torch.manual_seed(0)
    with torch.device(machine.place):
        model = WanTransformer3DModel(**config).eval()
        latents, prompt = torch.randn(shape), torch.randn(1, 512, model.config.text_dim)
        inputs = latents.bfloat16(), torch.tensor([500]), prompt.bfloat16()
    for name, weight in model.named_parameters():  # As from_pretrained does in bfloat16
        if not set(name.split(".")) & set(model._keep_in_fp32_modules):
            weight.data = weight.data.bfloat16()
    return model, inputs


def _check_all_were_sparse(router: sparge.Router) -> None:
    report = router.report()
    if report.dense or report.passed_on != {TOO_SHORT: report.sparse}:  # That is the prompt's call.
        raise RuntimeError(f"Not every layer was sparse. {report}")


def wan(machine: Machine) -> Iterator[Result]:
    """Each call finds its own order."""
    dense, inputs = _wan(machine, WAN_1_3B, LATENTS_480P)
    models = {density: deepcopy(dense) for density in SPEEDUPS}
    enable = sparge.integrations.diffusers.enable
    routers = [enable(x, sparge.Budget(d), min_tokens=MIN_TOKENS) for d, x in models.items()]
    with torch.no_grad():
        ms = machine.time({d: partial(x, *inputs) for d, x in {1: dense, **models}.items()}, 6)
    for router, (density, target) in zip(routers, SPEEDUPS.items(), strict=True):
        _check_all_were_sparse(router)
        what = f"Wan 1.3B, one pass, 32K, Budget({density:g}) / SDPA"
        yield Result(what, ms[1] / ms[density], target, f"{ms[density]:.0f} against {ms[1]:.0f} ms")


def wan_training(machine: Machine) -> Iterator[Result]:
    """Both passes of a LoRA's step, with gradient checkpointing."""
    import peft

    dense, inputs = _wan(machine, WAN_1_3B, LATENTS_480P)
    dense.requires_grad_(False).train().enable_gradient_checkpointing()
    dense.add_adapter(peft.LoraConfig(r=32, target_modules=["to_q", "to_k", "to_v", "to_out.0"]))
    models = {density: deepcopy(dense) for density in SPEEDUPS}
    enable = sparge.integrations.diffusers.enable
    routers = [enable(x, sparge.Budget(d), train=True) for d, x in models.items()]

    def step(model: Any) -> None:
        model(*inputs).sample.float().square().mean().backward()
        model.zero_grad()

    steps = {density: partial(step, x) for density, x in {1: dense, **models}.items()}
    ms, peaks = machine.time(steps, 2), {density: peak_mib(x) for density, x in steps.items()}
    for router, density in zip(routers, SPEEDUPS, strict=True):
        _check_all_were_sparse(router)
        what = f"Wan 1.3B, a LoRA's step, 32K, Budget({density:g}) / SDPA"
        times = f"{ms[density]:.0f} against {ms[1]:.0f} ms"
        memory = f"{peaks[density]:.0f} against {peaks[1]:.0f} MiB"
        yield Figure(what, ms[1] / ms[density], 0, f"{times}, {memory}")


def wan_memory(machine: Machine) -> Iterator[Result]:
    """Of the block alone, since the model's float32 head could hide its peak."""
    model, inputs = _wan(machine, WAN_14B_BLOCK, LATENTS_720P)
    (block,), block_inputs = model.blocks, []
    with torch.no_grad(), block.register_forward_pre_hook(lambda _, x: block_inputs.extend(x)):
        model(*inputs)
    model.compile_repeated_blocks(fullgraph=True)

    @torch.no_grad()
    def peak() -> float:
        model(*inputs)  # Compiles
        return peak_mib(partial(block, *block_inputs))

    theirs = peak()
    for name, blocks in (("Budget(0.25)", sparge.Budget(0.25)), ("Within", sparge.Within())):
        router = sparge.integrations.diffusers.enable(model, blocks, min_tokens=MIN_TOKENS)
        ours = peak()
        _check_all_were_sparse(router)
        what = f"Wan 14B, compiled block, MiB of {name} - SDPA"
        yield Result(what, ours - theirs, 600, f"{ours:.0f} against {theirs:.0f}", is_limit=True)


def peak_mib(call: Call) -> float:
    """Of torch's allocator, from which sparge takes its workspace, beyond what it held before."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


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
