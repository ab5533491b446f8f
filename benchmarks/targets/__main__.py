"""The command, which runs groups of targets by name."""

from collections.abc import Sequence

import click

from benchmarks.targets.backward import backward, backward_kinds, backward_mma, backward_uneven
from benchmarks.targets.frontier import frontier
from benchmarks.targets.long_context import indexer, mla, segment_gemm
from benchmarks.targets.masks import mask_costs, masks
from benchmarks.targets.mma import mma
from benchmarks.targets.models import patch, wan, wan_memory, wan_training
from benchmarks.targets.paged import paged_chunks, paged_decoding, paged_mixed, paged_prefill
from benchmarks.targets.plain import blockmap, budget, dense, host, python, rates, whole
from benchmarks.targets.reuse import reuse, reuse_speed
from benchmarks.targets.variants import (
    auto_precision,
    decoding,
    eight_bit,
    eight_bit_gain,
    triton,
    variants,
)
from sparge._core.arrays import is_gpu
from sparge.bench.command import plain_errors
from sparge.bench.machine import find_machine

_ATTENTION = python, blockmap, whole, budget, dense, rates, variants, decoding
_IN_8_BITS = eight_bit, eight_bit_gain, auto_precision
_OTHERS = masks, mask_costs, mla, indexer, segment_gemm, mma, triton, patch, wan, wan_memory, host
_TRAINING = backward, backward_kinds, backward_uneven, backward_mma, wan_training
_SERVING = paged_prefill, paged_chunks, paged_decoding, paged_mixed
_ON_CAPTURES = frontier, reuse, reuse_speed
GROUPS = {
    x.__name__: x
    for x in (*_ATTENTION, *_IN_8_BITS, *_OTHERS, *_TRAINING, *_SERVING, *_ON_CAPTURES)
}
ON_THE_HOST = {"host", "reuse"}


@click.command()
@click.argument("groups", nargs=-1, type=click.Choice(list(GROUPS)))
def main(groups: Sequence[str]) -> None:
    """Run these groups of speed targets, or all. The exit status is 1 if any is missed."""
    missed = 0
    with plain_errors():
        machine = find_machine("auto")
        needs_gpu = not ON_THE_HOST.issuperset(groups or GROUPS)
        if needs_gpu and not is_gpu(machine.place):
            raise RuntimeError(
                f'Only the groups "host" and "reuse" run here. {" ".join(machine.notes)}'
            )
        if needs_gpu and machine.backend != "cuda":
            raise RuntimeError(
                "These targets are for Hopper's tuned kernels. Elsewhere, run sparge-bench --peers."
            )
        click.echo(machine.name)
        for name in groups or GROUPS:
            for result in GROUPS[name](machine):
                click.echo(result)
                missed += not result.met
    if missed:
        raise click.ClickException(f"Targets missed: {missed}.")


if __name__ == "__main__":
    main()
