"""Where ComfyUI's models put the tokens of text and audio, which stay dense."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparge._dropin.call import SdpaCall
from sparge._dropin.prompt import NO_PROMPT, Prompt

OVER_AUDIO = "its queries or its keys are audio tokens"
UNKNOWN_PLACES = "the model's layout of text and audio tokens is for another length"

# For each package of `comfy.ldm`: whether the prompt is at (the start, the end) of the sequence.
# Other models get both.
_NOWHERE = "cosmos kandinsky5 kandinsky6 lightricks modules.diffusionmodules.openaimodel wan"
_AT_START = """aura boogu chroma cogvideo flux hunyuan_video ideogram4 krea2 lumina mage_flow
    minimax modules.diffusionmodules.mmdit omnigen pixeldit qwen_image"""
_AT_END = "ernie genmo hidream joyimage lens"
_PROMPT_ENDS = {
    **dict.fromkeys(_NOWHERE.split(), (0, 0)),
    **dict.fromkeys(_AT_START.split(), (1, 0)),
    **dict.fromkeys(_AT_END.split(), (0, 1)),
}


class Tokens(NamedTuple):
    """What is known of the tokens of one forward pass."""

    prompt: Prompt = NO_PROMPT
    layout: Any = None  # MiniMax H3's `PackedLayout`, which has text and audio among the video
    video: int = 0  # Its tokens, if audio is generated too

    def in_call(self, call: SdpaCall, options: Mapping[str, Any]) -> Prompt | str:
        """The tokens that stay dense, or why the whole call must."""
        sq, sk = call.query.shape[-2], call.key.shape[-2]
        if 2 * min(sq, sk) < self.video:  # LTX drops some tokens of a guide.
            return OVER_AUDIO
        if (layout := options.get("minimax_h3_layout", self.layout)) is not None:
            if layout.seq_len != sk:
                return UNKNOWN_PLACES
            return Prompt(is_prompt=_text_and_audio(tuple(layout.segments)))
        return self.prompt if sq <= sk else NO_PROMPT  # Cached references add only keys.


def find_tokens(network: Any, context: Tensor | None, conds: Mapping[str, Any]) -> Tokens:
    """From the arguments of ComfyUI's `apply_model`."""
    package = _package_of(network)
    first, last = _PROMPT_ENDS.get(package, (1, 1))
    texts, length = [context, conds.get("txt_byt5")], 0
    if package == "hunyuan_video":
        texts.append(conds.get("clip_fea"))
        if getattr(network.double_blocks[0], "flipped_img_txt", False):  # Up to ComfyUI 0.13
            first, last = last, first
    elif package == "lumina":  # The captions of references come first.
        texts += conds.get("ref_contexts") or ()
    elif package == "aura":
        texts.append(network.register_tokens)
    elif package == "hidream":  # Two of Llama's layers follow T5's tokens.
        length = 2 * conds["encoder_hidden_states_llama3"].shape[-2]
    length += sum(x.shape[1] for x in texts if x is not None)
    latents = conds.get("latent_shapes") or []
    return Tokens(
        Prompt(first * length, last * length),
        (conds.get("minimax_payload") or {}).get("layout"),
        picture_tokens(network, latents[0]) if len(latents) > 1 else 0,
    )


def picture_tokens(network: Any, latent_shape: Sequence[int]) -> int:
    """In one sample of this `[B, C, ...]` latent, rounded down."""
    patch = getattr(network, "patch_size", None) or getattr(network, "patch_spatial", 1)
    area = math.prod(patch) if isinstance(patch, Sequence) else patch**2
    return math.prod(latent_shape[2:]) // area


def _package_of(network: Any) -> str:
    """That of its class, or else of the nearest base that has a row in the table."""
    for kind in type(getattr(network, "_orig_mod", network)).__mro__:
        for package in _PROMPT_ENDS:
            if f"{kind.__module__}.".startswith(f"comfy.ldm.{package}."):
                return package
    return ""


@lru_cache(4)
def _text_and_audio(segments: tuple[tuple[int, int, str], ...]) -> Tensor:
    flags = torch.zeros(segments[-1][1], dtype=torch.bool, device="cpu")
    for start, stop, kind in segments:
        flags[start:stop] = kind == "text" or "audio" in kind
    return flags
