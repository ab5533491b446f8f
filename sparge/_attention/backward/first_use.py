"""The first-use check of the backward pass. See that of the forward pass."""

from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from sparge._attention import first_use, host
from sparge._attention.backward.gpu import on_gpu
from sparge._attention.backward.host import on_host
from sparge._attention.backward.plan import choose_kernel
from sparge._attention.backward.results import Results
from sparge._attention.backward.side import is_masked
from sparge._attention.blocks import BlockLayout
from sparge._core.arrays import Place
from sparge._runtime.device import Device
from sparge._runtime.session import side_session

TILE_ROWS = 12  # It divides the sample's queries and its keys.


@lru_cache(maxsize=256)
def check_first_use(device: Device, layout: BlockLayout) -> None:
    if not first_use.is_switched_on():
        return
    problem = layout.problem
    kernel = choose_kernel(device.arch, problem)
    small = replace(first_use.sample_of(problem), has_lengths=is_masked(problem))
    sample = BlockLayout(small, 1, first_use.Q_HEADS, layout.blkq, layout.blkk)
    measure, cure = partial(_measure, sample, problem.place), "Train with torch's own attention."
    first_use.check_once("The backward pass", device, kernel, sample, measure, cure)


def _measure(sample: BlockLayout, place: Place) -> float:
    problem = sample.problem
    operands, given, args = first_use.sample_inputs(sample)
    blocks = given.on_host(problem, host.read_inputs(problem, operands, args))
    out, lse = host.forward(blocks, True)
    d_out = np.random.default_rng(1).standard_normal(out.shape).astype(out.dtype)
    results = Results(out, lse, d_out, None)
    with side_session(problem.backend, place) as session:
        found = on_gpu(session, problem, operands, given, args, results)
    pairs = zip(found, on_host(blocks, args, results), strict=True)
    return float(np.max([first_use.worst_error(*pair, TILE_ROWS) for pair in pairs]))
