"""What 8 bits leave of Q, K, V and the weights. Tensors are BHSD."""

import torch
from torch.nn.functional import pad

# The keys in a tile and the format of the weights differ between back ends. These span them.
TILES = (128, torch.float8_e4m3fn), (32, torch.float8_e4m3fnuz)


def is_fp8(x):
    return x.element_size() == 1


def real_values(*tensors, scale_q=None, scale_k=None, scale_v=None, **_):
    """Of q, k and perhaps v. FP8 tensors become float32."""

    def real(x, scale):
        scale = torch.as_tensor(1 if scale is None else scale, device=x.device)
        return x.float() * scale.float().reshape(-1, 1, 1)

    pairs = zip(tensors, (scale_q, scale_k, scale_v), strict=False)
    return [real(x, scale) if is_fp8(x) else x for x, scale in pairs]


def _to_int8(x, largest):
    step = largest.clamp(min=1e-300) / 127
    return (x / step).round() * step


def to_fp8(x, largest, dtype):
    step = largest.clamp(min=1e-300) / torch.finfo(dtype).max
    return (x / step).clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(
        dtype
    ).double() * step


def int8_dots(q, k, kept, own):
    """`kept` flags the keys, of which the first `own` set the centre. k has q's heads."""
    q, k, kept, sk = q.double(), k.double(), kept[..., None], k.shape[2]
    centre = k[:, :, :own].sum(2, True) / kept[:, :, :own].sum(2, True).clamp(min=1)
    runs = pad((k - centre) * kept, (0, 0, 0, -sk % 32)).unflatten(2, (-1, 4, 8))
    k = _to_int8(runs, runs.abs().amax((3, 5), True)).flatten(2, 4)[:, :, :sk]
    return _to_int8(q, q.abs().amax(3, True)) @ k.mT + q @ centre.mT


def fp8_weights(weights, tile, dtype):
    """Each tile is rounded relative to its own largest weight."""
    tiles = pad(weights, (0, -weights.shape[3] % tile)).unflatten(3, (-1, tile))
    return to_fp8(tiles, tiles.amax(4, True), dtype).flatten(3)[..., : weights.shape[3]]
