"""`enable` on each of diffusers' image and video transformers."""

import re
from pathlib import Path

import diffusers.models.transformers
import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import sparge
from sparge._dropin.intercept import SdpaMode
from sparge.integrations.diffusers import disable, enable
from tests.sparge.integrations.diffusers_catalog import CATALOG, N, P, build

pytestmark = pytest.mark.filterwarnings(
    "ignore::FutureWarning", "ignore:In CPU autocast", "ignore:flex_attention called"
)
SELECTOR = sparge.MeanSim(topk=0.01)
USE_SDPA = [name for name, entry in CATALOG.items() if entry.dense]
JOINT = [name for name, entry in CATALOG.items() if any(entry.dense)]
# These call flex attention with a mask of their own, which needs a compiler.
NOT_BUILT = {"Kandinsky6SRTransformer3DModel", "WanAnimate2Transformer3DModel"}
ROUND_TO_BFLOAT16 = "Kandinsky5", "SanaWMTransformer"  # Their q and k, even in a float32 model
OTHER_KINDS = "AceStep|Audio|Music|Prior|Proteina|T5Film|Dual|DreamLite|^Transformer"


def run(model, inputs):
    return tree_leaves(model(**inputs, return_dict=False))[0]


@pytest.mark.parametrize("name", USE_SDPA)
def test_dense_matches_and_each_layer_keeps_its_prompt_dense(name, sparse_calls):
    (model, inputs), layers = build(name), []
    expected = run(model, inputs)
    enable(model, None, min_tokens=N)
    tolerance = 1e-2 if name.startswith(ROUND_TO_BFLOAT16) else 1e-4
    torch.testing.assert_close(run(model, inputs), expected, atol=tolerance, rtol=tolerance)

    enable(model, lambda layer, _: layers.append(layer) or SELECTOR, min_tokens=N)
    assert not torch.equal(run(model, inputs), expected)
    ranges = [call.blocks.dense_ranges for call in sparse_calls]
    assert list(zip(layers, ranges, strict=True)) == list(enumerate(CATALOG[name].dense))
    disable(model)
    assert torch.equal(run(model, inputs), expected)


@pytest.mark.parametrize("name", JOINT)
def test_the_catalog_has_the_prompt_where_the_model_puts_it(name):
    """When the prompt's tokens move, the first joint layer's keys change only in those ranges."""
    (model, inputs), entry, keys = build(name), CATALOG[name], []
    layer = next(i for i, ranges in enumerate(entry.dense) if ranges)

    def move(x):
        if name.startswith("BriaFibo2"):  # It pools them, so their order is lost.
            return -x
        return x.roll(1, x.shape.index(P if P in x.shape else P + N))

    for prompt in (inputs[entry.prompt], tree_map(move, inputs[entry.prompt])):
        calls = []
        with SdpaMode(lambda call, calls=calls: calls.append(call) or call.run_torch()):
            run(model, inputs | {entry.prompt: prompt})
        keys.append([call.key for call in calls if call.key.shape[2] >= N][layer])
    changed = (keys[0] - keys[1]).abs().amax((0, 1, 3)) > 1e-4
    assert changed.any()
    for ends in entry.dense[layer]:
        changed[slice(*ends)] = False
    assert not changed.any()


@pytest.mark.parametrize("name", [name for name in CATALOG if name not in USE_SDPA])
def test_self_attention_of_another_kind_is_reported(name):
    model, inputs = build(name)
    enable(model, SELECTOR, min_tokens=N)
    with pytest.warns(sparge.SlowPathWarning, match="but not the model's self-attention"):
        run(model, inputs)


@pytest.mark.parametrize("name", ["Kandinsky5Transformer3DModel", "ZImageTransformer2DModel"])
def test_blocks_of_text_are_no_layers_even_if_they_are_long_enough(name):
    (model, inputs), layers = build(name), []
    enable(model, lambda layer, _: layers.append(layer) or SELECTOR, min_tokens=0)
    run(model, inputs)
    assert sorted(set(layers)) == list(range(len(CATALOG[name].dense)))


def test_mochi_drops_the_padding_of_its_prompt(sparse_calls):
    model, inputs = build("MochiTransformer3DModel")
    enable(model, SELECTOR, min_tokens=N)
    run(model, inputs | {"encoder_attention_mask": torch.arange(P)[None] < 7})
    assert {call.blocks.dense_ranges for call in sparse_calls} == {((-7, None),)}


def test_z_image_with_captions_of_two_lengths_and_in_omni_mode(sparse_calls):
    model, inputs = build("ZImageTransformer2DModel")
    enable(model, SELECTOR, min_tokens=N)
    pictures, captions = inputs["x"] * 2, [torch.randn(n, 16) for n in (5, 40)]
    run(model, {"x": pictures, "cap_feats": captions, "t": torch.ones(2)})
    assert sparse_calls[-1].blocks.dense_ranges == ((-64, None),)
    omni = {"x": [pictures], "cap_feats": [captions], "image_noise_mask": [[0, 1]]}
    run(model, inputs | omni | {"siglip_feats": [None]})
    assert sparse_calls[-1].blocks.dense_ranges == ((0, 96),)


def test_a_subclass_with_a_forward_of_its_own(sparse_calls):
    (model, inputs), steps = build("ZImageTransformer2DModel"), []

    class HandsOn(type(model)):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    class Renames(HandsOn):
        def forward(self, pictures, time, captions):
            return super().forward(pictures, time, captions)

    model.__class__ = HandsOn
    enable(model, lambda _, step: steps.append(step) or SELECTOR, min_tokens=N)
    for _ in range(2):
        model(inputs["x"], inputs["t"], inputs["cap_feats"])
    assert (set(steps), sparse_calls[-1].blocks.dense_ranges) == ({0}, ((-32, None),))
    model.__class__ = Renames
    enable(model, SELECTOR, min_tokens=N)
    with pytest.raises(TypeError, match="by its argument 'x'"):
        model(inputs["x"], inputs["t"], inputs["cap_feats"])


def test_a_model_that_is_not_known_keeps_both_ends_dense(sparse_calls):
    class Novel(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = build("SD3Transformer2DModel")[0].transformer_blocks

        def forward(self, x, text):
            return self.blocks[0](x, text, torch.ones(1, 64))

    enable(model := Novel(), SELECTOR, min_tokens=N)
    model(torch.randn(1, N, 64), torch.randn(1, P, 64))
    assert [call.blocks.dense_ranges for call in sparse_calls] == [((0, P), (-P, None))]


def test_the_catalog_and_the_docs_have_every_model():
    names = {x for x in dir(diffusers.models.transformers) if x[0].isupper()}
    assert {x for x in names if not re.search(OTHER_KINDS, x)} <= {*CATALOG, *NOT_BUILT}
    docs = (Path(__file__).parents[3] / "docs/integrations.md").read_text()
    stems = [re.sub("(Transformer)?([23]DModel)?$", "", x) for x in {*CATALOG, *NOT_BUILT}]
    assert [x for x in stems if not re.search(rf"\b{x}\b", docs)] == []
