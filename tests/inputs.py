"""Seeded inputs."""

import torch

import sparge

INTERPRETED = "cpu:0"  # The torch device of tensors that go to the interpreter
# Of each torch device. torch says "cuda" on ROCm too.
BACKEND = {"cpu": "host", "cuda": "hip" if torch.version.hip else "cuda", INTERPRETED: "hip"}
BLOCK_SIZES = [(128, 64), (128, 128), (64, 128), (64, 64)]


def exact_in_fp8(normal):
    """In quarters. Sums of 128 products are then exact, even in the 14 bits that Hopper keeps."""
    return (4 * normal).round().clamp(-15, 15) / 4


def sized(device, usual, interpreted):
    return interpreted if device == INTERPRETED else usual


def is_interpreted(x):
    """A tensor forgets the index of its CPU, so this asks where a call would send it."""
    return x.is_cpu and sparge._runtime.operands.is_gpu(x.device)


def make_qkv(device, sq, sk=None, *, batch=1, heads=2, kv_heads=None, dim=64, v_dim=None,
             dtype=torch.bfloat16, seed=0):  # fmt: skip
    """BHSD. Each run of tokens has a theme of random strength, so only some are self-similar."""
    generator = torch.Generator().manual_seed(seed)

    def tokens(heads, length, dim, run=64):
        runs = (batch, heads, -(-length // run))
        theme = torch.randn(*runs, dim, generator=generator)
        theme *= 4 * torch.rand(*runs, 1, generator=generator)
        noise = torch.randn(batch, heads, length, dim, generator=generator)
        return (0.6 * (noise + theme.repeat_interleave(run, 2)[:, :, :length])).to(device, dtype)

    sk, kv_heads = sk or sq, kv_heads or heads
    q = tokens(heads, sq, dim, run=128)
    return q, tokens(kv_heads, sk, dim), tokens(kv_heads, sk, v_dim or dim)


def clustered_qkv(device, tokens, *, heads, dim=64):
    """Each token belongs to one of a few clusters, in no order, and attends mostly to its own."""
    generator = torch.Generator().manual_seed(0)
    cluster = torch.randperm(tokens, generator=generator) % 8
    centers = torch.randn(2, 1, heads, 8, dim, generator=generator)[[0, 0, 1]][..., cluster, :]
    noise = torch.randn(3, 1, heads, tokens, dim, generator=generator)
    return [*((centers + 0.5 * noise) * (24 / dim) ** 0.25).to(device, torch.bfloat16)]


def among_nans(x):
    """The same values, with NaN after each row, each head and the whole tensor."""
    room = x.new_full(
        [size + extra for size, extra in zip(x.shape, (1, 1, 130, 8), strict=True)], torch.nan
    )
    return room[tuple(map(slice, x.shape))].copy_(x)


def random_map(q, k, blkq=128, blkk=64, seed=0):
    """Each Q block has a density of its own, from empty to full."""
    generator = torch.Generator().manual_seed(seed)
    q_blocks = (*q.shape[:2], -(-q.shape[2] // blkq))
    density = 1.4 * torch.rand(*q_blocks, 1, generator=generator) - 0.2
    mask = torch.rand(*q_blocks, -(-k.shape[2] // blkk), generator=generator) < density
    return sparge.BlockMap.from_mask(mask.to(q.device), blkq=blkq, blkk=blkk)


def random_case(rng, device):
    """q, k, v in BHSD, and causal options."""
    kv_heads, batch = rng.choice([1, 2]), rng.choice([1, 2, 3])
    most, whole = sized(device, (900, 512), (330, 256))
    sq, sk = (rng.choice([rng.randint(1, 130), rng.randint(131, most), whole]) for _ in range(2))
    dim = rng.choice([8, 40, 64, 72, 128, 128, 160, 256])
    qkv = make_qkv(
        device,
        sq,
        sk,
        batch=batch,
        heads=kv_heads * rng.choice([1, 3]),
        kv_heads=kv_heads,
        dim=dim,
        v_dim=rng.choice([dim, dim, dim, 64, 136]),
        dtype=rng.choice([torch.float16, torch.bfloat16]),
        seed=rng.randrange(2**31),
    )
    options = {"scale": rng.choice([None, None, 0.03])}
    if rng.random() < 0.5:
        offsets = [rng.randint(-sq - 5, sk + 5) for _ in range(batch)]
        options |= {"is_causal": True, "q_offset": rng.choice([0, sk - sq, offsets])}
    return qkv, options


def as_bshd(tensors):
    return [x.transpose(1, 2).contiguous() for x in tensors]
