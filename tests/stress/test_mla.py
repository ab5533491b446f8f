"""Random calls of MLA's decoding and prefill, against float64."""

import pytest

from tests.inputs import sized
from tests.sparge.mla.cases import FORMATS, MODES, Decoding
from tests.stress.seeds import assert_cases, over_seeds
from tests.stress.strides import scattered

pytestmark = pytest.mark.filterwarnings(r"ignore:\w+ is copied on each call")
VARIANTS = 2 * len(FORMATS)  # Each format in two tests, since one would be the last to end


def check_mla(case):
    rng, device = case.rng, case.device
    is_prefill = rng.random() < 0.3
    mode = "slots" if is_prefill else rng.choice(MODES)
    batch = rng.choice(sized(device, [1, 1, 2, 3, 7, 7, 40], [1, 2, 3]))
    batch = 150 if device == "cuda" and rng.random() < 0.03 else batch
    most = sized(device, max(3000 // batch, 70), 150)
    topk = rng.choice([1, 64, 128, *rng.sample(range(1, most), 3)])
    shortened = [rng.randint(-2, topk + 2) for _ in range(batch)]
    arguments = {
        "lengths": [
            rng.choice([rng.randint(0, 70), 64, *rng.sample(range(1, most), 2)])
            for _ in range(batch)
        ],
        "mode": mode,
        "form": FORMATS[case.seed % len(FORMATS)],
        "sq": 1 if is_prefill or batch > 7 else rng.choice(sized(device, [1, 1, 2, 5], [1, 2])),
        "heads": rng.choice(sized(device, [1, 16, 64, 128, rng.randint(1, 140)], [1, 16, 33])),
        "topk": topk,
        "page_size": rng.choice([1, 16, 64, 64, rng.randint(2, 256)]),
        "causal": mode != "slots" and rng.random() < 0.5,
        "topk_length": shortened if mode != "dense" and rng.random() < 0.4 else None,
        "sinks": rng.random() < 0.3,
        "scale": rng.choice([None, 0.002, 0.0722, 0.3]),
    }
    split_keys = rng.random() < 0.8
    call = Decoding(device, **arguments, seed=case.data_seed)
    call.q, call.cache = scattered(rng, call.q), scattered(rng, call.cache)
    if mode != "dense" and rng.random() < 0.3:
        shape = {"form": arguments["form"], "sq": arguments["sq"], "page_size": rng.randint(1, 9)}
        lengths = [rng.randint(0, 100) for _ in range(batch)]
        call.with_extra(Decoding(device, lengths, topk=rng.randint(1, 100), **shape))
    case.note(**arguments, is_prefill=is_prefill, split_keys=split_keys, q=call.q, cache=call.cache)
    if is_prefill:
        call.check_prefill(errors=case.errors)
    else:
        call.check(call.run(split_keys=split_keys), case.errors)


@over_seeds(0.08, VARIANTS)
def test_mla(device, seeds):
    assert_cases(check_mla, device, seeds)
