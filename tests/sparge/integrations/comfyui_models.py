"""Tiny random models of ComfyUI's own classes, from the checkout at `COMFYUI_PATH`."""

import os
from operator import attrgetter

import pytest
import torch


def import_comfy():
    """For a fixture."""
    if not (path := os.environ.get("COMFYUI_PATH")):
        pytest.skip("needs a checkout of ComfyUI, which is no package: set COMFYUI_PATH")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(path)
        import comfy.cli_args

        comfy.cli_args.args.cpu = comfy.cli_args.args.use_pytorch_cross_attention = True
        import comfy.sample
        import comfy.supported_models

        yield comfy


# fmt: off
WAN = {"image_model": "wan2.1", "model_type": "t2v", "dim": 64, "ffn_dim": 32, "num_heads": 2,
       "num_layers": 2, "text_dim": 16}
JOINT = {"vec_in_dim": 768, "context_in_dim": 16, "hidden_size": 64, "mlp_ratio": 1.0, "depth": 1,
         "num_heads": 2, "depth_single_blocks": 1, "axes_dim": [8, 12, 12], "theta": 256,
         "qkv_bias": True, "guidance_embed": False, "in_channels": 16, "out_channels": 16}
FLUX = JOINT | {"image_model": "flux", "patch_size": 2, "txt_ids_dims": []}
HUNYUAN = JOINT | {"image_model": "hunyuan_video", "patch_size": [1, 2, 2], "byt5": False,
                   "meanflow": False, "use_cond_type_embedding": False, "vision_in_dim": None,
                   "meanflow_sum": False}
HEADS = {"num_layers": 2, "attention_head_dim": 32, "num_attention_heads": 2}
QWEN = HEADS | {"joint_attention_dim": 16, "axes_dims_rope": (8, 12, 12)}
HIDREAM = HEADS | {"patch_size": 2, "in_channels": 16, "out_channels": 16, "num_single_layers": 1,
                   "caption_channels": [16, 16], "text_emb_dim": 768, "axes_dims_rope": (8, 12, 12),
                   "llama_layers": [0, 1, 0]}
LUMINA = {"in_channels": 16, "dim": 64, "n_layers": 2, "n_refiner_layers": 0, "n_heads": 2,
          "cap_feat_dim": 16, "axes_dims": (8, 12, 12), "axes_lens": (300, 512, 512)}
AURA = {"dim": 64, "n_layers": 2, "n_double_layers": 1, "n_heads": 2, "global_conddim": 64,
        "cond_seq_dim": 16}
H3 = HEADS | {"hidden_size": 64, "token_refiner_num_layers": 1, "ffn_hidden_size": 32,
              "attention_head_dim": 128, "text_dim": 16, "time_embed_hidden_size": 32,
              "time_embed_dim": 32}
LTX = HEADS | {"cross_attention_dim": 64, "audio_cross_attention_dim": 64, "caption_channels": 8,
               "audio_attention_head_dim": 32, "audio_num_attention_heads": 2,
               "connector_attention_head_dim": 8, "connector_num_attention_heads": 1}
# fmt: on
VIDEO, IMAGE = (1, 16, 4, 16, 16), (1, 16, 32, 32)
MODELS = {  # The settings, and the shapes of the latents
    "WAN21_T2V": (WAN, VIDEO),
    "WAN21_CausalAR_T2V": (WAN, (1, 16, 3, 32, 32)),
    "FluxSchnell": (FLUX, IMAGE),
    "HunyuanVideo": (HUNYUAN, VIDEO),
    "QwenImage": (QWEN, (1, 16, 1, 32, 32)),
    "HiDream": (HIDREAM, IMAGE),
    "Lumina2": (LUMINA, IMAGE),
    "AuraFlow": (AURA, (1, 4, 32, 32)),
    "MiniMaxH3": (H3, (1, 24, 4, 16, 16), (1, 32, 2, 10)),
    "LTXAV": (LTX, (1, 128, 4, 8, 8), (1, 8, 70, 16)),
}
PARAMS = {
    "FluxSchnell": "flux.model.FluxParams",
    "HunyuanVideo": "hunyuan_video.model.HunyuanVideoParams",
}


def load(comfy, name):
    if not hasattr(comfy.supported_models, name):
        pytest.skip(f"this ComfyUI has no {name}")
    settings = MODELS[name][0]
    if name in PARAMS:  # Each version takes only its own.
        known = attrgetter(PARAMS[name])(comfy.ldm).__annotations__
        settings = {x: y for x, y in settings.items() if x in known}
    config = getattr(comfy.supported_models, name)(settings)
    config.set_inference_dtype(torch.float32, None)
    model, cpu = config.get_model({}), torch.device("cpu")
    torch.manual_seed(0)
    for weight in model.diffusion_model.state_dict().values():
        if weight.is_floating_point():
            weight.normal_(0, 0.2)
    return comfy.model_patcher.ModelPatcher(model, cpu, cpu)


def sample(comfy, model, name, sampler="euler", lengths=(20, 20), steps=3, seeds=(0, 0)):
    """`seeds` are those of the first latent, and of the prompts and the audio."""
    first, others = (torch.Generator().manual_seed(x) for x in seeds)
    _, shape, *audio = MODELS[name]
    noise = [
        torch.randn(shape, generator=first),
        *(torch.randn(x, generator=others) for x in audio),
    ]
    latent = [torch.zeros_like(x) for x in noise]
    noise, latent = (
        comfy.nested_tensor.NestedTensor(x) if audio else x[0] for x in (noise, latent)
    )
    prompts = []
    for n in lengths:
        conds = {"pooled_output": torch.ones(1, 768)}
        if name == "HunyuanVideo":
            conds["attention_mask"] = (torch.arange(20) < 12)[None].long()
        if name == "Lumina2":
            conds["attention_mask"] = torch.ones(1, n, dtype=torch.long)
        if name == "HiDream":
            conds["conditioning_llama3"] = torch.randn(1, 2, 9, 16, generator=others)
        prompts.append([[torch.randn(1, n, 16, generator=others), conds]])
    is_guided = name not in ("HunyuanVideo", "MiniMaxH3", "WAN21_CausalAR_T2V")  # Batch 2 fails.
    sigmas = comfy.samplers.calculate_sigmas(model.model.model_sampling, "simple", steps)
    settings = 1.0 + is_guided, comfy.samplers.ksampler(sampler), sigmas, *prompts, latent
    with torch.inference_mode():
        return comfy.sample.sample_custom(model, noise, *settings, disable_pbar=True, seed=0)
