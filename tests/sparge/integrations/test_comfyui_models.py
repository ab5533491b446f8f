"""The second node and the node's folder in the checkout at `COMFYUI_PATH`."""

import asyncio
import json
import logging
import shutil

import pytest
import torch

import sparge
from sparge.integrations import comfyui
from sparge.integrations._comfyui_install import NAME, NODE
from sparge.integrations._comfyui_override import OVERRIDE
from sparge.integrations._comfyui_tokens import OVER_AUDIO
from tests.sparge.integrations.comfyui_models import import_comfy, load, sample

pytestmark = pytest.mark.full("it needs a checkout of ComfyUI")
comfy = pytest.fixture(import_comfy, scope="module", name="comfy")
EXTRAS = "hunyuan", "images", "model_advanced"  # The files of the example's other nodes
JOINT = "FluxSchnell", "HunyuanVideo", "QwenImage", "HiDream", "Lumina2", "AuraFlow", "MiniMaxH3"


def node(model, **settings):
    settings = {"method": "Budget", "start_percent": 0, "min_tokens": 256} | settings
    return comfyui.SpargeSparseAttention().patch(model, **settings)[0]


@pytest.mark.parametrize("name", JOINT)
def test_the_dense_tokens_are_those_that_do_not_come_from_the_picture(comfy, name, sparse_calls):
    """In the first layer, only the picture's keys depend on its latent."""
    model, keys = load(comfy, name), []

    def spy(original, q, k, *args, **kwargs):
        if (rows := k[0, 0] if k.ndim == 4 else k[0]).shape[0] >= 256:
            keys[-1].append(rows.clone())
        return original(q, k, *args, **kwargs)

    (spied := model.clone()).model_options["transformer_options"][OVERRIDE] = spy
    for seed in (0, 1):
        keys.append([])
        sample(comfy, spied, name, steps=1, seeds=(seed, 0))
    sample(comfy, node(model), name, steps=1)
    is_dense = torch.zeros(len(keys[0][0]), dtype=torch.bool)
    for start, stop in sparse_calls[0].blocks.dense_ranges:
        is_dense[start:stop] = True
    assert is_dense.any() and torch.equal(is_dense, (keys[0][0] == keys[1][0]).all(1))


def test_audio_attends_to_all_of_the_video(comfy, caplog):
    caplog.set_level(logging.INFO)
    sample(comfy, node(load(comfy, "LTXAV")), "LTXAV", steps=1)
    assert "2 sparse" in caplog.text and f"2 passed on: {OVER_AUDIO}" in caplog.text


def test_the_causal_wan(comfy):
    model = load(comfy, name := "WAN21_CausalAR_T2V")
    expected = sample(comfy, model, name, "ar_video")
    for blocks, is_close in ((sparge.Budget(1), True), (sparge.Budget(0.1), False)):
        patched, router = comfyui.enable(model, blocks, min_tokens=512, reuse_steps=2)
        out = sample(comfy, patched, name, "ar_video")
        assert torch.allclose(out, expected, atol=1e-3, rtol=1e-3) == is_close
        assert router.report().sparse == 2 * 4 * 2  # Two frames, four passes, two layers
    assert torch.equal(sample(comfy, model, name, "ar_video"), expected)


def test_percentages_and_reuse_over_twenty_steps(comfy, sparse_calls):
    model = node(
        load(comfy, "WAN21_T2V"),
        start_percent=0.2,
        end_percent=0.75,
        dense_layers="0",
        reuse_steps=2,
    )
    sample(comfy, model, "WAN21_T2V", lengths=(20, 7), steps=20)  # In separate passes
    assert [x.blocks.order is None for x in sparse_calls] == [True, False, False, False] * 6


def test_comfyui_loads_the_model_with_room_for_the_workspace(comfy, monkeypatch):
    asked, load_models = [], comfy.model_management.load_models_gpu

    def spy(models, **sizes):
        asked.append(sizes["minimum_memory_required"])
        return load_models(models, **sizes)

    monkeypatch.setattr(comfy.model_management, "load_models_gpu", spy)
    model = load(comfy, "WAN21_T2V")
    for each in (model, node(model), model):
        sample(comfy, each, "WAN21_T2V", steps=1)
    assert [round(x - asked[0]) for x in asked] == [0, 78 * 2 * 256, 0]


def test_comfyui_loads_the_folder_and_validates_its_example(comfy, tmp_path, monkeypatch):
    import execution
    import folder_paths
    import nodes
    from comfy_config.config_parser import extract_node_configuration

    folder = str(shutil.copytree(NODE, tmp_path / NAME))
    extras = [f"{folder_paths.base_path}/comfy_extras/nodes_{x}.py" for x in EXTRAS]
    assert all(asyncio.run(nodes.load_custom_node(x)) for x in (folder, *extras))
    config = extract_node_configuration(folder)
    assert (config.project.name, len(config.project.supported_accelerators)) == (NAME, 2)

    (path,) = NODE.glob("example_workflows/*.json")
    workflow, prompt = json.loads(path.read_text()), {}
    sources = {link: [str(node), slot] for link, node, slot, *_ in workflow["links"]}
    for each in workflow["nodes"]:
        inputs = {x["name"]: sources[x["link"]] for x in each["inputs"]}
        values, kind = iter(each["widgets_values"]), nodes.NODE_CLASS_MAPPINGS[each["type"]]
        for name in [x for x in kind.INPUT_TYPES()["required"] if x not in inputs]:
            inputs[name] = next(values)
            if name == "seed":  # The front end adds a widget that changes it.
                next(values)
        prompt[str(each["id"])] = {"class_type": each["type"], "inputs": inputs}
    files = [x["widgets_values"][0] for x in workflow["nodes"] if x["type"].endswith("Loader")]
    monkeypatch.setattr(folder_paths, "get_filename_list", lambda _: files.copy())
    assert asyncio.run(execution.validate_prompt("", prompt, None)) == (True, None, ["11"], {})
    prompt["5"]["inputs"]["start_percent"] = 20
    assert not asyncio.run(execution.validate_prompt("", prompt, None))[0]
