"""What 8 bits leave of Q, K, V and P. Tensors are BHSD."""

import torch
from torch.nn.functional import pad

# The keys in a tile and the format of P differ between back ends. These span them.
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
    limit = torch.finfo(dtype).max
    step = largest.clamp(min=1e-300) / limit
    return (x / step).clamp(-limit, limit).to(dtype).double() * step


def _balance(q, centred, mean_key, kept, group):
    """For each column: (its share of K's variance / its share of Q's directions) ** (1 / 4)."""

    def shares(x):
        total = x.sum(3, True)
        return torch.where((total > 2**-120) & (total < 2.0**120), x / total, 1).clamp(min=2**-18)

    directions = (q.square() / q.square().sum(3, True)).nan_to_num(0).sum(2, True)
    directions = directions.unflatten(1, (-1, group)).sum(2).repeat_interleave(group, 1)
    variance = centred.square().sum(2, True) / kept.sum(2, True).clamp(min=1)
    variance = variance.maximum(2**-16 * (variance + mean_key.square()))
    return (shares(variance) / shares(directions)) ** 0.25


def _rotated(x):
    signs = [[(-1) ** (i & j).bit_count() for i in range(8)] for j in range(8)]
    return (x.unflatten(3, (-1, 8)) @ x.new_tensor(signs)).flatten(3) / 8**0.5


def int8_scores(q, k, kept, real, group, sharing=8):
    """S = Q K^T. The `kept` among the first `real` keys set the mean key. k has q's heads.

    `group` of those share a KV head, and `sharing` keys have one scale.
    """
    q, k, kept, sk = q.double(), k.double(), kept[..., None], k.shape[2]
    mean_key = k[:, :, :real].sum(2, True) / kept[:, :, :real].sum(2, True).clamp(min=1)
    k, shifts = (k - mean_key) * kept, q @ mean_key.mT
    balance = _balance(q, k[:, :, :real], mean_key, kept[:, :, :real], group)
    q, k = _rotated(q * balance), _rotated(k / balance)
    shape = (-1, 4, 4, 2) if sharing == 8 else (-1, 1, 1, 1)
    runs = pad(k, (0, 0, 0, -sk % 32)).unflatten(2, shape)
    k = _to_int8(runs, runs.abs().amax((3, 5, 6), True)).flatten(2, 5)[:, :, :sk]
    return _to_int8(q, q.abs().amax(3, True)) @ k.mT + shifts


def p_to_fp8(p, tile, dtype):
    """Each tile is rounded relative to its own largest element."""
    tiles = pad(p, (0, -p.shape[3] % tile)).unflatten(3, (-1, tile))
    return to_fp8(tiles, tiles.amax(4, True), dtype).flatten(3)[..., : p.shape[3]]


def p_by_integer_exp(p, tile, dtype):
    """The same, where the bits of the result are 8 * log2(p) plus a constant."""
    tiles = pad(p, (0, -p.shape[3] % tile)).unflatten(3, (-1, tile))
    largest = tiles.amax(4, True).clamp(min=1e-300)
    values = torch.arange(127, device=p.device).to(torch.uint8).view(dtype).double()
    bits = (126 + 8 * (tiles / largest).log2()).round().nan_to_num(0).clamp(min=0)
    return (values[bits.long()] * (largest / values[126])).flatten(3)[..., : p.shape[3]]
