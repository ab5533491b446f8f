"""A block map, when it is made at once. `torch_ops` has the same functions for torch to trace."""

import math
from collections.abc import Sequence

import host_ref
from sparge._attention import host
from sparge._attention.args import AttentionArgs
from sparge._attention.blocks import GpuSelector
from sparge._attention.checks import describe_call
from sparge._attention.decoding import for_pages
from sparge._attention.inputs import send_inputs
from sparge._core.arrays import Array, from_numpy, native_backend, place_of, to_numpy
from sparge._runtime.params import new_params
from sparge._runtime.session import open_session
from sparge._runtime.support import SUPPORT
from sparge._select.meansim.rule import MeanSimRule
from sparge._select.meansim.selector import MeanSimSelector


def blockmap(operands: Sequence[Array], rule: MeanSimRule, args: AttentionArgs) -> Sequence[Array]:
    """The map, the LUT and the counts."""
    problem, selector = describe_call(operands, args), MeanSimSelector(rule)
    selector.check(problem, args)
    if problem.backend == "host":
        blocks = selector.on_host(problem, host.read_inputs(problem, operands, args))
        return tuple(from_numpy(x, problem.place) for x in blocks.chosen)
    chooser: GpuSelector = for_pages(selector, problem) if problem.kv.is_paged else selector
    with open_session(problem.backend, problem.place) as session:
        plan = chooser.plan(session.device, problem, True)
        inputs = send_inputs(session, problem, operands, args)
        blocks = chooser.on_gpu(session, plan, inputs, session.scratch(plan.workspace_bytes))
        return tuple(map(session.deliver, blocks.chosen))


def encode_lut(block_map: Array) -> Sequence[Array]:
    """The LUT and the counts."""
    place = place_of("mask", block_map)
    if (backend := native_backend(place)) == "host":
        return tuple(from_numpy(x, place) for x in host_ref.encode_lut(to_numpy(block_map)))
    with open_session(backend, place) as session:
        lut = session.empty(block_map.shape, "int32")
        counts = session.empty(block_map.shape[:-1], "int32")
        p = new_params("EncodeLutParams")
        p.block_map, p.nk = session.address_of(block_map), block_map.shape[-1]
        p.lut, p.valid_block_num = lut.data_ptr(), counts.data_ptr()
        q_blocks, device = math.prod(block_map.shape[:-1]), session.device
        device.bind(SUPPORT, "encode_lut", p, q_blocks, device.wave)(session.stream)
        return session.deliver(lut), session.deliver(counts)
