"""How the keys are shared out over the chip."""

import random
from itertools import pairwise

import numpy as np
import pytest
import torch

import host_ref
from sparge import mla
from sparge._core.arrays import to_numpy
from sparge._mla import forward
from sparge._mla.plan import count_partitions
from sparge._mla.problem import Inputs, Settings
from tests.inputs import INTERPRETED
from tests.sparge.mla.cases import Decoding


@pytest.fixture
def chip(any_gpu, request):
    """A GPU with room for many partitions."""
    if any_gpu == INTERPRETED:
        request.getfixturevalue("hip_runtime").compute_units = 7
    return any_gpu


def random_lengths(rng):
    most = rng.choice([70, 3000, 100_000])
    return [rng.choice([0, 64, rng.randint(0, most)]) for _ in range(rng.choice([1, 3, 40, 150]))]


@pytest.mark.parametrize("seed", range(100))
def test_the_partitions_cover_every_tile_once_and_evenly(seed):
    rng = random.Random(seed)
    lengths, partitions = random_lengths(rng), rng.choice([1, 2, 33, 304])
    rows, num_splits = host_ref.mla.schedule(lengths, partitions)
    tiles = [(b, i) for b, length in enumerate(lengths) for i in range(max(-(-length // 64), 1))]
    number = {tile: i for i, tile in enumerate([*tiles, (len(lengths), 0)])}
    borders = [number[tuple(row[:2])] for row in rows.tolist()]
    assert (borders[0], borders[-1]) == (0, len(tiles)) and borders == sorted(borders)

    shares = [tiles[first:end] for first, end in pairwise(borders)]
    pieces = [b for share in shares for b in {b for b, _ in share}]
    assert np.diff(num_splits).tolist() == np.bincount(pieces).tolist()
    costs = [len(share) + len({b for b, _ in share}) for share in shares]
    assert max(costs) <= (len(tiles) + len(lengths)) / partitions + 3

    split = [(b, n) for b, n in enumerate(np.diff(num_splits)) if n > 1]
    assert [(b, parts) for b, _, parts in rows[:, 3:] if parts] == split
    slots = [first for _, first, parts in rows[:, 3:] if parts] + [x[2] for x in rows if x[1]]
    assert sorted(slots) == list(range(len(slots)))
    assert len(slots) <= min(len(lengths), partitions - 1) + partitions - 1  # The workspace's


@pytest.mark.parametrize(("batch", "splits"), [(128, 128), (100, 131)])
def test_equal_sequences_stay_whole_where_that_costs_little(batch, splits):
    assert host_ref.mla.schedule([2048] * batch, 33)[1][-1] == splits


@pytest.mark.parametrize("seed", range(24))
def test_the_device_writes_the_hosts_schedule(any_gpu, seed, request):
    rng = random.Random(seed)
    if any_gpu == INTERPRETED:
        request.getfixturevalue("hip_runtime").compute_units = rng.choice([3, 80, 304])
    lengths, heads = random_lengths(rng), rng.choice([16, 128])
    lengths = [2048] * rng.choice([64, 128, 230]) if seed % 4 == 1 else lengths
    zeros = torch.zeros(576, dtype=torch.bfloat16, device=any_gpu)
    table = torch.zeros(len(lengths), 100, dtype=torch.int32, device=any_gpu)
    q, cache = zeros.expand(len(lengths), 1, heads, -1), zeros.expand(1, 1000, 1, -1)
    inputs = Inputs(q, cache, None, None, table, table.new_tensor(lengths), None)
    made = forward.schedule(inputs, Settings(1.0, False, False, False, "auto"))
    assert len(made[0]) > 1
    for ours, hosts in zip(made, host_ref.mla.schedule(lengths, len(made[0]) - 1), strict=True):
        np.testing.assert_array_equal(to_numpy(ours), hosts)


@pytest.mark.parametrize("lengths", [[1100], [30, 700, 0, 64, 65, 200], [20] * 9], ids=len)
def test_partitions_and_sequences_span_each_other(chip, lengths):
    metadata, num_splits = mla.get_mla_metadata()
    assert num_splits is None and not metadata.have_initialized
    case = Decoding(chip, lengths, "dense", sinks=True)
    case.check(case.run(metadata))
    assert metadata.have_initialized and metadata.num_splits.device == case.q.device
    pieces = metadata.num_splits.diff().tolist()
    assert all(
        n > 3 if length > 500 else n == 1 or length > 64
        for n, length in zip(pieces, lengths, strict=True)
    )


def test_an_unsplit_sequence_has_the_bits_that_it_has_alone(chip):
    case, metadata = Decoding(chip, [60, 600], "dense"), mla.get_mla_metadata()[0]
    out, lse = case.run(metadata)
    assert (metadata.num_splits.diff() > 1).tolist() == [False, True]
    whole, whole_lse = case.run(split_keys=False)
    assert torch.equal(out[0], whole[0]) and torch.equal(lse[0], whole_lse[0])


def test_a_schedule_for_other_lengths_gives_the_right_result(chip):
    metadata = mla.get_mla_metadata()[0]
    Decoding(chip, [500, 10, 300], "dense").run(metadata)
    made = metadata.tile_scheduler_metadata.clone()
    case = Decoding(chip, [70, 330, 0], "dense")
    case.check(case.run(metadata))
    assert torch.equal(metadata.tile_scheduler_metadata, made)


def test_later_calls_launch_no_scheduler(gfx942, hip_runtime):
    case, metadata = Decoding(gfx942, [200], "dense"), mla.get_mla_metadata(None, 16, 1, topk=8)[0]
    for options in ({}, {}, {"split_keys": False}):
        case.run(metadata, **options)
    both = ["attend_to_latents", "combine_few_splits"]
    assert [x.kernel for x in hip_runtime.launches] == ["schedule_splits", *both, *both, both[0]]


@pytest.mark.parametrize("units", [132, 304])
def test_any_number_of_row_groups_fills_most_of_the_chip(units):
    device = type("Device", (), {"compute_units": units})
    for groups in range(1, units // 2):
        workgroups = count_partitions(device, groups) * groups
        assert workgroups / (-(-workgroups // units) * units) > 0.85
    assert count_partitions(device, 4) == units // 4
