"""Random forms in which `attention` takes the same keys, values and masks."""

import math
from itertools import pairwise

import torch
from torch.nn.attention.flex_attention import create_block_mask

import sparge
from tests.paged import POOLS, as_pages
from tests.stress.strides import list_or_tensor

FLOATS = torch.float32, torch.float64
TOKEN_MASK_OPTIONS = "mask_mod", "attn_mask", "key_ranges"


def as_cache(rng, kv, dtype):
    """k and v in FP8, their real values and their scales. Powers of two keep those exact."""
    stored, real, scales = [], [], {}
    for name, x in zip(("scale_k", "scale_v"), kv, strict=True):
        largest = max(float(x.nan_to_num().abs().max()), 1)
        least = math.ceil(math.log2(largest / min(torch.finfo(dtype).max, 256)))
        each = [2.0 ** (least + rng.randrange(3)) for _ in range(x.shape[1])]
        factors = torch.tensor(each, device=x.device)[:, None, None]
        stored.append((x / factors).to(dtype))
        real.append((stored[-1].float() * factors).to(x.dtype))
        scales[name] = each[0] if len({*each}) == 1 else list_or_tensor(rng, x.device, each, FLOATS)
    return stored, real, scales


def padded(x, starts, length):
    """Varlen tokens as a padded batch."""
    batch = x.new_zeros(len(starts) - 1, x.shape[1], length, x.shape[3])
    for sequence, (start, end) in zip(batch, pairwise(starts), strict=True):
        sequence[:, : end - start] = x[0, :, start:end]
    return batch


def in_pages(rng, kv, lengths, seed):
    """The pools of a padded batch, and its block table."""
    page_size = rng.choice([1, 16, 16, 64, 256, rng.randint(2, 130)])
    *pools, table = as_pages(*kv, lengths, page_size, rng.choice(POOLS), seed)
    return pools, table.to(rng.choice([torch.int32, torch.int64]))


def token_mask_options(rng, device, shape, options):
    """The token masks among `options`: as they are, or made into one object beforehand."""
    masks = {name: options[name] for name in TOKEN_MASK_OPTIONS if name in options}
    if not masks or rng.random() < 0.6:
        return masks
    if [*masks] == ["mask_mod"] and rng.random() < 0.5:
        return {"attn_mask": create_block_mask(masks["mask_mod"], *shape, device=device)}
    return {"attn_mask": sparge.token_mask(shape, **masks, device=device)}


def token_masks_of(b, sq, sk, options):
    """Those of one varlen sequence, from those of the padded batch."""
    own = {}
    if (function := options.get("mask_mod")) is not None:
        own["mask_mod"] = lambda first, *indices: function(first + b, *indices)
    if (mask := options.get("attn_mask")) is not None:
        own["attn_mask"] = mask[b % len(mask), :, :sq, :sk]
    if (ranges := options.get("key_ranges")) is not None:
        own["key_ranges"] = (ranges if ranges.ndim == 2 else ranges[b])[:sq]
    return own
