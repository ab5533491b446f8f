"""A call's q, k, v and options, in the form that each back end reads."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from sparge._attention.args import FP8_SCALES, OPTIONS, AttentionArgs
from sparge._attention.fields import MASK_FIELDS, TOKEN_MASK_FIELDS
from sparge._attention.problem import Problem
from sparge._attention.sequences import plan_sequences
from sparge._core.arrays import Array
from sparge._masks.spec import CAUSAL, NO_MASK, MaskSpec
from sparge._masks.visibility import SubBatch, Visibility
from sparge._runtime.sending import send, value_fields
from sparge._runtime.session import Session


class HostInputs(NamedTuple):
    operands: Sequence[NDArray]  # In BHSD
    mask: MaskSpec
    options: dict[str, Any]  # Those that are on, as arguments of `host_ref.attention`

    @property
    def visibility(self) -> Visibility:
        return Visibility.of(self.operands[0], self.operands[1], "BHSD", self.mask)

    def sub_batches(self) -> Iterator[tuple[SubBatch, list[NDArray]]]:
        """Those that have both queries and keys, each with its operands."""
        q, *kv = self.operands
        for sub_batch in self.visibility.sub_batches():
            rows = sub_batch.sequences if self.mask.is_paged else slice(None)
            arrays = [q[:, :, sub_batch.queries], *(x[rows, :, sub_batch.keys] for x in kv)]
            if all(x.size for x in arrays):
                yield sub_batch, arrays


@dataclass(slots=True)
class DeviceInputs:
    """Each tuple holds the values of some fields of the kernels' parameters."""

    operands: Sequence[int]
    mask: tuple[float, ...] = (0,) * len(MASK_FIELDS)
    scales: tuple[float, ...] = (0, 1) * len(FP8_SCALES)  # `DeviceValues` for each
    options: tuple[float, ...] = ()  # For `option_fields`
    quantized: tuple[int, ...] = ()  # For `QUANTIZED_FIELDS`, once they are written


def option_fields(problem: Problem) -> list[str]:
    tables = [f"tables.{i}.data" for i in range(len(problem.table_shapes))]
    return value_fields(*_sent_options(problem)) + tables


def _sent_options(problem: Problem) -> list[str]:
    return [name for name in problem.options if OPTIONS[name].is_param and OPTIONS[name].per]


def _send_token_mask(session: Session, spec: MaskSpec) -> tuple[int, ...]:
    """For `TOKEN_MASK_FIELDS`."""
    if (x := spec.token_mask) is None:
        return (0,) * len(TOKEN_MASK_FIELDS)
    arrays = x.blocks, x.extents, x.bits, x.key_ranges, x.bias, x.row_offsets
    return *(0 if array is None else session.address_of(array) for array in arrays), len(x.bits)


def send_inputs(
    session: Session,
    problem: Problem,
    operands: Sequence[Array],
    args: AttentionArgs,
    out_and_lse: tuple[int, int] = (0, 0),
) -> DeviceInputs:
    """With no wait for the device. Also clears the results of queries outside all sequences."""
    addresses, spec = session.operands(problem, operands), args.mask
    if not args.given and (spec is NO_MASK or spec is CAUSAL):
        return DeviceInputs(addresses)

    def sent(names: Sequence[str], none: float) -> tuple[float, ...]:
        values: tuple[float, ...] = ()
        for name in names:
            values += send(session, getattr(args, name), getattr(problem, OPTIONS[name].per), none)
        return values

    described, table = (
        (0, 0),
        0 if args.block_table is None else session.address_of(args.block_table),
    )
    if spec.has_lengths:
        mask_batch = 0 if spec.key_padding_mask is None else spec.key_padding_mask.shape[0]
        plan = plan_sequences(session.device, problem, mask_batch)
        described = plan.launch(session, spec, table, out_and_lse)
    mask = (
        *_send_token_mask(session, spec),
        table,
        *send(session, spec.q_offset, problem.batch),
        *described,
    )
    if not args.given:
        return DeviceInputs(addresses, mask)
    options = *sent(_sent_options(problem), math.nan), *map(session.address_of, args.tables)
    return DeviceInputs(addresses, mask, sent(FP8_SCALES, 1), options)
