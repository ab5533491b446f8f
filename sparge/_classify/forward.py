"""Classifying, when it runs at once. `torch_ops` has the same function for torch to trace."""

from host_ref.geometry import count_blocks
from host_ref.token_mask import BLKK, BLKQ
from sparge._classify import host
from sparge._classify.plan import plan_classify
from sparge._classify.sources import Sources
from sparge._masks.tables import MaskTables
from sparge._runtime.operands import Operand, choose_backend
from sparge._runtime.session import open_session


def most_stored(sources: Sources) -> int:
    """The blocks that may need bits, whatever the sources hold."""
    batch, heads, sq, sk = sources.shape
    return (
        batch * heads * count_blocks(sq, BLKQ) * count_blocks(sk, BLKK) if sources.has_bits else 0
    )


def classify(sources: Sources, backend: str, room: int | None) -> MaskTables:
    """All tables but `key_ranges` and `bias`, which are sources.

    `bits` gets room for `most_stored` blocks. With `None` it gets no more than it needs, which
    waits for the device.
    """
    backend = choose_backend([Operand("The mask", (), None, sources.place, None, True)], backend)
    if backend == "host":
        return host.classify(sources, room)
    with open_session(backend, sources.place) as session:
        return plan_classify(session.device, sources).launch(session, sources, room)
