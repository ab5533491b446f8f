"""A call's options on their way to the device, with no wait for it."""

import math

from sparge._attention.args import Options
from sparge._attention.fields import NOTHING_SENT, DeviceValues, Sent
from sparge._attention.problem import Problem
from sparge._core.checks import ScalarOrArray
from sparge._masks.plan import plan_sequences
from sparge._masks.spec import Masks
from sparge._runtime import support
from sparge._runtime.session import Session


def send_options(
    session: Session, problem: Problem, options: Options, out_and_lse: tuple[int, int] = (0, 0)
) -> Sent:
    """Also clears the results of packed queries that belong to no sequence."""
    _, _, q_offset, _, _, masks, variant = options
    if masks is None and variant is None and type(q_offset) is int and not q_offset:
        return NOTHING_SENT
    described = 0, 0
    if masks is not None and problem.ragged:
        described = _describe_sequences(session, problem, masks, out_and_lse)
    sent_masks = (*send(session, q_offset, problem.batch), *described)
    if variant is None:
        return Sent(sent_masks)
    qk_scales = (
        *send(session, variant.scale_q, problem.q_heads, 1),
        *send(session, variant.scale_k, problem.kv_heads, 1),
    )
    v_scale = send(session, variant.scale_v, problem.kv_heads, 1)
    threshold = send(session, variant.pvthreshd, problem.q_heads) if problem.skips else ()
    return Sent(sent_masks, qk_scales, v_scale, (*threshold, *map(session.packed, variant.tables)))


def _describe_sequences(
    session: Session, problem: Problem, masks: Masks, out_and_lse: tuple[int, int]
) -> tuple[int, int]:
    mask = masks.key_padding_mask
    plan = plan_sequences(session.device, problem, 0 if mask is None else mask.shape[0])
    lengths = (
        *send(session, masks.kv_lens, problem.batch, problem.sk),
        *send(session, masks.cu_seqlens_q, problem.batch + 1),
        *send(session, masks.cu_seqlens_k, problem.batch + 1),
    )
    return plan.launch(
        session.stream,
        lengths,
        0 if mask is None else session.packed(mask),
        out_and_lse if problem.packed else (0, 0),
        session.scratch(plan.workspace_bytes),
    )


def send(
    session: Session, series: ScalarOrArray, count: int, none: float = math.nan
) -> DeviceValues:
    """A series for `count` heads or sequences, as the kernels read it."""
    if series is None:
        return 0, none
    if isinstance(series, (float, int)):
        return 0, series
    if not isinstance(series, tuple):
        return session.packed(series.detach().double().expand(count)), 0
    if len(series) == 1:
        return send(session, series[0], count, none)
    address = session.scratch(8 * count)
    values = [none if value is None else value for value in series]
    support.store_values(session.device, session.stream, values, address)
    return address, 0


def send_integers(session: Session, series: ScalarOrArray) -> tuple[int, int]:
    """The kernels' `Integers`: the address, or 0, and the bytes of one."""
    if series is None or not len(series):
        return 0, 8
    if not isinstance(series, tuple):
        return session.packed(series), series.element_size()
    address = session.scratch(8 * len(series))
    support.store_values(session.device, session.stream, series, address, "int64")
    return address, 8
