"""A small instance of each of diffusers' image and video transformers, with 256 picture tokens.

Each entry says which tokens must stay dense in each layer, as read from the model's code.
"""

from typing import Any, NamedTuple

import diffusers
import pytest
import torch
from torch import arange, ones, randn, tensor, zeros

from tests.sparge.integrations.diffusion_models import HEADS, PROMPT

N, P = 256, PROMPT
NONE, FIRST, LAST = (), ((0, P),), ((-P, None),)


class Entry(NamedTuple):
    config: dict[str, Any]
    inputs: dict[str, Any]
    dense: list[tuple]  # For each layer, the dense ranges of its self-attention
    prompt: str = "encoder_hidden_states"


def grid(*sizes):
    return torch.cartesian_prod(*(arange(float(n)) for n in sizes))


def h3_layout(keyframe=64, audio=24, video=N):
    """[text | keyframe | audio | video], as its pipeline packs them."""
    tags = tensor([1] * P + [0] * keyframe + [2] * audio + [0] * video)
    return {
        "hidden_states": randn(1, keyframe + video, 16),
        "encoder_hidden_states": randn(1, P, 16),
        "token_tags": tags,
        "position_ids": grid(1, 1, len(tags)),
        "timestep": tensor([0.5]),
        "timestep_indices": torch.zeros_like(tags),
        "text_indices": arange(P),
    }, [(tags == tag).nonzero()[:, 0] for tag in (0, 2)]


def catalog():
    torch.manual_seed(0)
    two, both = HEADS | {"num_layers": 2}, HEADS | {"num_layers": 1, "num_single_layers": 1}
    axes, mask, pooled = (8, 12, 12), ones(1, P, dtype=torch.bool), randn(1, 8)
    text = {"encoder_hidden_states": randn(1, P, 16), "timestep": tensor([0.5])}
    masked = {"encoder_attention_mask": mask}
    image = text | {"hidden_states": randn(1, 4, 32, 32)}
    video = text | {"hidden_states": randn(1, 4, 4, 16, 16)}
    tokens = text | {"hidden_states": randn(1, N, 16)}
    frames_first = text | {"hidden_states": randn(1, 4, 4, 16, 16), "timestep": ones(1, 4)}
    channels = {"in_channels": 4, "out_channels": 4}
    sizes = {"target_size": tensor([[256, 256]]), "crop_coords": zeros(1, 2)}
    plain = [NONE] * 2

    wan = two | channels | {"text_dim": 16, "ffn_dim": 32}
    flux = both | {"in_channels": 16, "joint_attention_dim": 16, "axes_dims_rope": axes}
    flux_in = tokens | {"img_ids": grid(1, 16, 16), "txt_ids": zeros(P, 3)}
    flux2 = flux | {"axes_dims_rope": (8,) * 4}
    flux2_in = tokens | {"img_ids": grid(1, 16, 16, 1), "txt_ids": grid(1, 1, 1, P)}
    cog = two | channels | {"text_embed_dim": 16, "time_embed_dim": 16}
    cog_video = cog | {"sample_frames": 13, "sample_height": 16, "sample_width": 16,
                       "max_text_seq_length": P}  # fmt: skip
    cog_image, cog_in = cog | {"condition_dim": 8}, image | sizes
    hunyuan = both | channels | {"num_refiner_layers": 1, "text_embed_dim": 16,
                                 "rope_axes_dim": axes, "guidance_embeds": False}  # fmt: skip
    pixart = two | {"cross_attention_dim": 64, "caption_channels": 16}
    sana = pixart | channels | {"num_cross_attention_heads": 2, "cross_attention_head_dim": 32}
    ltx = pixart | {"in_channels": 16, "out_channels": 16}
    ltx_in = tokens | masked | {"num_frames": 4, "height": 8, "width": 8}
    ltx2 = ltx | {"audio_in_channels": 8, "audio_out_channels": 8, "audio_num_attention_heads": 2,
                  "audio_attention_head_dim": 8, "audio_cross_attention_dim": 16}  # fmt: skip
    joy = {"in_channels": 4, "hidden_size": 64, "num_attention_heads": 2, "text_dim": 16,
           "num_layers": 2, "rope_dim_list": list(axes)}  # fmt: skip
    lumina = {"hidden_size": 64, "num_layers": 2, "num_attention_heads": 2, "num_kv_heads": 1}
    z = {"in_channels": 4, "dim": 64, "n_layers": 2, "n_refiner_layers": 1, "n_heads": 2,
         "cap_feat_dim": 16, "axes_dims": axes}  # fmt: skip
    kandinsky = {"in_visual_dim": 4, "out_visual_dim": 4, "time_dim": 16, "model_dim": 64,
                 "ff_dim": 32, "num_visual_blocks": 2, "axes_dims": axes}  # fmt: skip
    with_text = kandinsky | {"in_text_dim": 16, "in_text_dim2": 8, "num_text_blocks": 2}
    kandinsky_in = text | {"hidden_states": randn(1, 4, 16, 16, 4), "pooled_projections": pooled}
    ropes = {"visual_rope_pos": [arange(4), arange(8), arange(8)], "text_rope_pos": arange(P)}
    h3 = two | {"hidden_size": 32, "num_refiner_layers": 1, "ffn_dim": 32, "in_channels": 4,
                "text_dim": 16, "time_embed_hidden_dim": 16, "time_embed_dim": 16,
                "rope_freq_dim": 4}  # fmt: skip
    h3_in, (h3_video, h3_audio) = h3_layout()
    h3_image_in, (h3_image, _) = h3_layout(0, 0)

    # fmt: off
    return {
        "AllegroTransformer3DModel": Entry(
            pixart | {"attention_head_dim": 48, "cross_attention_dim": 96}, video, plain),
        "AnyFlowFARTransformer3DModel": Entry(
            wan | {"chunk_partition": (4,)},
            frames_first | {
                "r_timestep": ones(1, 4), "chunk_partition": [4],
                "kv_cache_flag": {"num_cached_chunks": 0, "is_cache_step": False},
                "kv_cache": [dict.fromkeys(["full_cache", "compressed_cache"],
                                           zeros(2, 1, 2, N, 32))] * 2},
            plain),
        "AnyFlowTransformer3DModel": Entry(wan, frames_first | {"r_timestep": ones(1, 4)}, plain),
        "AuraFlowTransformer2DModel": Entry(
            HEADS | {"sample_size": 32, "num_mmdit_layers": 1, "num_single_dit_layers": 1,
                     "joint_attention_dim": 16, "caption_projection_dim": 64},
            image, [((0, P + 8),)] * 2),
        "BriaFibo2Transformer2DModel": Entry(
            z | {"injection_layer_ids": (1,), "perceiver_num_layers": 1, "gist_step": 8,
                 "min_num_gist_tokens": 16, "max_num_gist_tokens": 16},
            image | {"encoder_hidden_states": randn(1, 2, P, 16)},
            [NONE, *[((0, 16), (-16, None))] * 2]),
        "BriaFiboTransformer2DModel": Entry(
            flux | {"text_encoder_dim": 8},
            flux_in | {"text_encoder_layers": [randn(1, P, 8)] * 2, "joint_attention_kwargs": {}},
            [FIRST] * 2),
        "BriaTransformer2DModel": Entry(flux, flux_in, [FIRST] * 2),
        "ChromaTransformer2DModel": Entry(
            flux | {"approximator_hidden_dim": 16, "approximator_layers": 1}, flux_in, [FIRST] * 2),
        "ChronoEditTransformer3DModel": Entry(wan, video, plain),
        "CogVideoXTransformer3DModel": Entry(cog_video, video, [FIRST] * 2),
        "CogView3PlusTransformer2DModel": Entry(
            cog_image, cog_in | {"original_size": sizes["target_size"]}, [FIRST] * 2),
        "CogView4Transformer2DModel": Entry(
            cog_image, cog_in | {"original_size": sizes["target_size"]}, [FIRST] * 2),
        "ConsisIDTransformer3DModel": Entry(cog_video, video, [FIRST] * 2),
        "Cosmos3OmniTransformer": Entry(
            {"head_dim": 32, "hidden_size": 64, "intermediate_size": 32, "latent_channel": 4,
             "num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 2,
             "patch_latent_dim": 16, "vocab_size": P, "rope_axes_dim": (6, 5, 5),
             "sound_gen": True, "sound_dim": 4},
            {"input_ids": arange(P), "text_indexes": arange(P), "und_len": P,
             "position_ids": arange(P + N + 8).expand(3, -1), "sequence_length": P + N + 8,
             "vision_tokens": [randn(1, 4, 4, 16, 16)], "vision_token_shapes": [(4, 8, 8)],
             "vision_sequence_indexes": arange(N) + P, "vision_mse_loss_indexes": arange(N) + P,
             "vision_timesteps": ones(N), "vision_noisy_frame_indexes": [arange(4)],
             "sound_tokens": [randn(4, 8)], "sound_token_shapes": [(8, 1, 1)],
             "sound_sequence_indexes": arange(8) + P + N, "sound_timesteps": ones(8),
             "sound_mse_loss_indexes": arange(8) + P + N, "sound_noisy_frame_indexes": [arange(8)]},
            [((0, P), (-8, None))] * 2, "input_ids"),
        "CosmosTransformer3DModel": Entry(
            two | channels | {"text_embed_dim": 16, "adaln_lora_dim": 8, "max_size": (4, 16, 16),
                              "concat_padding_mask": False},
            video, plain),
        "DiTTransformer2DModel": Entry(
            two, {"hidden_states": image["hidden_states"], "timestep": tensor([9]),
                  "class_labels": tensor([1])},
            plain),
        "EasyAnimateTransformer3DModel": Entry(
            cog | {"patch_size": 2, "mmdit_layers": 1}, video, [FIRST] * 2),
        "ErnieImageTransformer2DModel": Entry(
            channels | {"hidden_size": 64, "num_attention_heads": 2, "num_layers": 2,
                        "ffn_hidden_size": 32, "patch_size": 2, "text_in_dim": 16,
                        "rope_axes_dim": axes},
            {"hidden_states": image["hidden_states"], "timestep": tensor([9.0]),
             "text_bth": randn(1, P, 16), "text_lens": tensor([P])},
            [LAST] * 2, "text_bth"),
        "Flux2Transformer2DModel": Entry(flux2 | {"guidance_embeds": False}, flux2_in, [FIRST] * 2),
        "Flux3Transformer2DModel": Entry(flux2, flux2_in, [NONE, FIRST]),
        "FluxTransformer2DModel": Entry(
            flux | {"pooled_projection_dim": 8}, flux_in | {"pooled_projections": pooled},
            [FIRST] * 2),
        "GlmImageTransformer2DModel": Entry(
            cog_image | {"prior_vq_quantizer_codebook_size": 4},
            cog_in | {"prior_token_id": zeros(1, N).long(), "prior_token_drop": zeros(1, N).bool()},
            [FIRST] * 2),
        "HeliosTransformer3DModel": Entry(wan | {"rope_dim": axes}, video, plain),
        "HiDreamImageTransformer2DModel": Entry(
            both | channels | {"patch_size": 2, "caption_channels": [16, 8], "text_emb_dim": 8,
                               "axes_dims_rope": axes, "max_resolution": (32, 32),
                               "llama_layers": [0, 1]},
            {"hidden_states": image["hidden_states"], "timesteps": tensor([9.0]),
             "encoder_hidden_states_t5": randn(1, P, 16), "pooled_embeds": pooled,
             "encoder_hidden_states_llama3": randn(2, 1, 5, 8)},
            [((-P - 10, None),)] * 2, "encoder_hidden_states_t5"),
        "HunyuanDiT2DModel": Entry(
            two | {"in_channels": 4, "patch_size": 2, "hidden_size": 64, "cross_attention_dim": 16,
                   "cross_attention_dim_t5": 16, "pooled_projection_dim": 8, "text_len": P,
                   "text_len_t5": P, "use_style_cond_and_image_meta_size": False},
            image | {"text_embedding_mask": mask, "text_embedding_mask_t5": mask,
                     "encoder_hidden_states_t5": randn(1, P, 16)},
            plain),
        "HunyuanImageTransformer2DModel": Entry(
            hunyuan | {"patch_size": (2, 2), "rope_axes_dim": (16, 16)}, image | masked,
            [LAST] * 2),
        "HunyuanVideo15Transformer3DModel": Entry(
            two | channels | {"num_refiner_layers": 1, "patch_size": 2, "text_embed_dim": 16,
                              "text_embed_2_dim": 8, "image_embed_dim": 8, "rope_axes_dim": axes},
            video | masked | {"encoder_hidden_states_2": randn(1, 3, 8),
                              "encoder_attention_mask_2": ones(1, 3),
                              "image_embeds": randn(1, 2, 8)},
            [((-P - 5, None),)] * 2),
        "HunyuanVideoFramepackTransformer3DModel": Entry(
            hunyuan | {"pooled_projection_dim": 8, "has_image_proj": True, "image_proj_dim": 8,
                       "has_clean_x_embedder": True, "in_channels": 16},
            text | masked | {
                "hidden_states": randn(1, 16, 4, 16, 16), "pooled_projections": pooled,
                "image_embeds": randn(1, 2, 8), "indices_latents": arange(4),
                **{f"latents_{x}": randn(1, 16, 4, 16, 16)
                   for x in ("clean", "history_2x", "history_4x")},
                **{f"indices_latents_{x}": arange(4)
                   for x in ("clean", "history_2x", "history_4x")}},
            [((-P - 2, None),)] * 2),
        "HunyuanVideoTransformer3DModel": Entry(
            hunyuan | {"pooled_projection_dim": 8}, video | masked | {"pooled_projections": pooled},
            [LAST] * 2),
        "Ideogram4Transformer2DModel": Entry(
            two | {"in_channels": 16, "intermediate_size": 32, "adaln_dim": 16,
                   "llm_features_dim": 16, "mrope_section": (6, 5, 5)},
            {"hidden_states": randn(1, P + N, 16), "encoder_hidden_states": randn(1, P + N, 16),
             "timestep": tensor([0.5]), "position_ids": grid(1, 1, P + N)[None].long(),
             "segment_ids": ones(1, P + N).long(), "indicator": tensor([[3] * P + [2] * N])},
            [FIRST] * 2),
        "JoyImageEditPlusTransformer3DModel": Entry(
            joy, text | {"hidden_states": randn(1, N, 4, 1, 2, 2), "shape_list": [[(1, 16, 16)]]},
            [LAST] * 2),
        "JoyImageEditTransformer3DModel": Entry(joy, video, [LAST] * 2),
        "Kandinsky5Transformer3DModel": Entry(with_text, kandinsky_in | ropes, plain),
        "Kandinsky6Transformer3DModel": Entry(
            with_text | {"visual_cond": False, "in_audio_dim": 4, "out_audio_dim": 4},
            kandinsky_in | {"audio_hidden_states": randn(1, 8, 4)}, plain),
        "KandinskyS2VTransformer3DModel": Entry(
            with_text | {"in_audio_dim": 8, "num_audio_blocks": 1, "enable_framepack": False},
            kandinsky_in | ropes | {
                "audio_hidden_states": randn(1, 16, 8), "audio_rope_pos": arange(16),
                "reference_hidden_states": randn(1, 1, 16, 16, 4),
                "memory_hidden_states": [randn(1, 1, 16, 16, 4)] * 3,
                "reference_rope_pos": [arange(1), arange(8), arange(8)],
                "memory_rope_pos": [[arange(1), arange(8), arange(8)]] * 3},
            plain),
        "Krea2Transformer2DModel": Entry(
            two | {"in_channels": 16, "num_key_value_heads": 1, "intermediate_size": 32,
                   "text_hidden_dim": 16, "num_text_layers": 3, "text_num_attention_heads": 2,
                   "text_num_key_value_heads": 2, "text_intermediate_size": 16,
                   "axes_dims_rope": axes},
            tokens | {"encoder_hidden_states": randn(1, P, 3, 16),
                      "position_ids": grid(1, 1, P + N)},
            [FIRST] * 2),
        "LTX2VideoTransformer3DModel": Entry(
            ltx2, ltx_in | {"audio_hidden_states": randn(1, 8, 8), "audio_num_frames": 8,
                            "audio_encoder_hidden_states": randn(1, P, 16)},
            plain),
        "LTXVideoTransformer3DModel": Entry(ltx, ltx_in, plain),
        "LatteTransformer3DModel": Entry(
            pixart | channels | {"num_layers": 1, "sample_size": 32, "patch_size": 2,
                                 "norm_type": "ada_norm_single", "video_length": 2},
            text | {"hidden_states": randn(1, 4, 2, 32, 32)}, [NONE]),
        "LongCatImageTransformer2DModel": Entry(flux, flux_in, [FIRST] * 2),
        "Lumina2Transformer2DModel": Entry(
            lumina | {"in_channels": 4, "num_refiner_layers": 1, "axes_dim_rope": axes,
                      "cap_feat_dim": 16},
            image | masked, [NONE, FIRST, FIRST]),
        "LuminaNextDiT2DModel": Entry(
            lumina | {"cross_attention_dim": 16},
            image | {"encoder_mask": mask, "cross_attention_kwargs": {},
                     "image_rotary_emb": torch.polar(ones(16, 16, 16), randn(16, 16, 16))},
            plain),
        "MiniMaxH3ImageTransformer2DModel": Entry(
            h3, h3_image_in | {"image_indices": h3_image, "pdd_step_index": 0}, [FIRST] * 2),
        "MiniMaxH3Transformer3DModel": Entry(
            h3 | {"audio_in_channels": 4},
            h3_in | {"audio_hidden_states": randn(1, 24, 4), "video_indices": h3_video,
                     "audio_indices": h3_audio},
            [((0, P), (P + 64, P + 88))] * 2),
        "MochiTransformer3DModel": Entry(
            two | {"in_channels": 4, "pooled_projection_dim": 16, "text_embed_dim": 16},
            video | masked, [LAST] * 2),
        "MotifVideoTransformer3DModel": Entry(
            both | channels | {"num_single_layers": 2, "num_decoder_layers": 1,
                               "text_embed_dim": 16, "rope_axes_dim": axes},
            video, [LAST, LAST, NONE]),
        "NucleusMoEImageTransformer2DModel": Entry(
            two | {"in_channels": 16, "joint_attention_dim": 16, "axes_dims_rope": axes,
                   "moe_enabled": False},
            tokens | {"img_shapes": (1, 16, 16)}, [LAST] * 2),
        "OmniGenTransformer2DModel": Entry(
            {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2,
             "intermediate_size": 32, "num_layers": 2, "pad_token_id": 0, "vocab_size": P,
             "pos_embed_max_size": 16,
             "rope_scaling": {"short_factor": [1] * 16, "long_factor": [1] * 16}},
            {"hidden_states": image["hidden_states"], "timestep": tensor([0.5]),
             "input_ids": arange(P)[None], "input_img_latents": [], "input_image_sizes": {},
             "attention_mask": None, "position_ids": arange(P + 1 + N)},
            [((0, P + 1),)] * 2, "input_ids"),
        "OvisImageTransformer2DModel": Entry(flux, flux_in, [FIRST] * 2),
        "PAN2Transformer3DModel": Entry(
            two | channels | {"num_refiner_layers": 1, "text_embed_dim": 16, "rope_axes_dim": axes},
            video, [LAST] * 2),
        "PRXTransformer2DModel": Entry(
            {"in_channels": 4, "context_in_dim": 16, "hidden_size": 64, "num_heads": 2, "depth": 2,
             "axes_dim": [16, 16]},
            image, [FIRST] * 2),
        "PixArtTransformer2DModel": Entry(pixart | {"sample_size": 32}, image, plain),
        "QwenImage21Transformer2DModel": Entry(
            two | {"in_channels": 16, "context_in_dim": 16, "axes_dims_rope": axes},
            text | {"hidden_states": randn(1, 16 + N, 16),
                    "img_shapes": [[(1, 4, 4), (1, 16, 16)]],
                    "img_mask": tensor([[0] * 6 + [1] * 4 + [0] * 10 + [1] * (N // 4)]).bool()},
            [((0, 6), (22, 32))] * 2),
        "QwenImageTransformer2DModel": Entry(
            two | {"in_channels": 16, "joint_attention_dim": 16, "axes_dims_rope": axes},
            tokens | {"img_shapes": [(1, 16, 16)]}, [FIRST] * 2),
        "SD3Transformer2DModel": Entry(
            two | channels | {"joint_attention_dim": 16, "caption_projection_dim": 64,
                              "pooled_projection_dim": 8},
            image | {"pooled_projections": pooled}, [LAST] * 2),
        "SanaTransformer2DModel": Entry(sana | {"patch_size": 2}, image, []),
        "SanaVideoTransformer3DModel": Entry(sana, video, []),
        "SanaWMLTX2RefinerTransformer3DModel": Entry(
            ltx2, tokens | {"video_rotary_emb": (ones(1, N, 64), zeros(1, N, 64))}, plain),
        "SanaWMTransformer3DModel": Entry(
            {"in_channels": 4, "num_layers": 2, "hidden_size": 64, "num_attention_heads": 2,
             "softmax_every_n": 1, "linear_head_dim": 32, "caption_channels": 16},
            text | masked | {"hidden_states": randn(1, 4, 4, 8, 8), "timestep": ones(1, 1, 4)},
            plain),
        "SkyReelsV2Transformer3DModel": Entry(wan, video, plain),
        "WanAnimateTransformer3DModel": Entry(
            wan | {"in_channels": 12, "latent_channels": 4, "image_dim": None,
                   "motion_encoder_size": 16, "motion_style_dim": 8, "motion_dim": 4,
                   "motion_encoder_channel_sizes": {"4": 8, "8": 8, "16": 8},
                   "motion_encoder_dim": 8, "face_encoder_hidden_dim": 8,
                   "inject_face_latents_blocks": 2},
            text | {"hidden_states": randn(1, 12, 4, 16, 16),
                    "pose_hidden_states": randn(1, 4, 3, 16, 16),
                    "face_pixel_values": randn(1, 3, 9, 16, 16)},
            plain),
        "WanTransformer3DModel": Entry(wan, video, plain),
        "WanVACETransformer3DModel": Entry(
            wan | {"vace_layers": [0, 1], "vace_in_channels": 4},
            video | {"control_hidden_states": randn(1, 4, 4, 16, 16)}, [NONE] * 4),
        "ZImageTransformer2DModel": Entry(
            z | {"n_kv_heads": 2},
            {"x": [randn(4, 1, 32, 32)], "t": tensor([0.5]), "cap_feats": [randn(P, 16)]},
            [NONE, *[((-32, None),)] * 2], "cap_feats"),
    }
    # fmt: on


with torch.random.fork_rng([]):
    CATALOG = catalog()


def build(name, **config):
    """Some models start with weights that are zero or not set, so these are drawn again."""
    if not hasattr(diffusers, name):
        pytest.skip(f"diffusers {diffusers.__version__} has no {name}")
    torch.manual_seed(0)
    model = getattr(diffusers, name)(**CATALOG[name].config | config).eval().requires_grad_(False)
    for weight in model.parameters():
        if weight.ndim > 1:
            weight.normal_(0, weight[0].numel() ** -0.5)
    return model, CATALOG[name].inputs
