"""`sparge-comfyui`, and the node's folder."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import sparge
from sparge.integrations import _comfyui_install as install
from sparge.integrations import comfyui
from sparge.integrations._comfyui_install import NAME, NODE

ROOT = Path(__file__).parents[3]
ALL_PACKAGES = install.PACKAGES
LINE = "from sparge.integrations.comfyui import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS\r\n"


@pytest.fixture(autouse=True)
def package(monkeypatch, tmp_path_factory):
    """A small one takes sparge's place."""
    (folder := tmp_path_factory.mktemp("site") / "sparge").mkdir()
    (folder / "__init__.py").write_text("first")
    monkeypatch.setattr(install, "PACKAGES", [folder])
    return folder


@pytest.fixture
def nodes(tmp_path):
    """The `custom_nodes` of a portable build."""
    for name in ("comfy", "custom_nodes"):
        (tmp_path / "Ünï côde" / "ComfyUI" / name).mkdir(parents=True)
    (tmp_path / "Ünï côde/ComfyUI/main.py").touch()
    return tmp_path / "Ünï côde/ComfyUI/custom_nodes"


def run(folder, *options, status=0):
    words = [str(x) for x in (folder, *(options or ["--skip-requirements"]))]
    result = CliRunner().invoke(install.main, words, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def names(folder):
    return sorted(x.name for x in folder.iterdir())


def fake_python(path, version=(3, 12), has=("pip", "torch", "torchsde"), builds=("13.0", None)):
    """It answers the probe, and writes its other arguments into `pip.txt`."""
    answer = json.dumps([version, has, *builds])
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"""#!/bin/sh
case "$*" in *find_spec*) echo '{answer}';; *) echo "$@" > "${{0%/*}}/pip.txt"; exit $FAIL;; esac
""")
    path.chmod(0o755)
    return path.with_name("pip.txt")


@pytest.mark.parametrize("levels_up", [0, 1, 2])
def test_any_folder_of_a_portable_build(nodes, levels_up):
    run([nodes, *nodes.parents][levels_up])
    assert names(nodes) == [NAME]
    assert (nodes / NAME / "lib/sparge/__init__.py").read_text() == "first"


def test_another_folder_is_refused_until_it_holds_the_data_of_comfyui_desktop(tmp_path):
    (tmp_path / "custom_nodes").mkdir()
    assert "is not ComfyUI's folder" in run(tmp_path, status=1)
    assert names(tmp_path / "custom_nodes") == []
    (tmp_path / "models").mkdir()
    run(tmp_path)
    assert names(tmp_path / "custom_nodes") == [NAME]


def test_an_update_replaces_only_what_is_ours(nodes, package):
    run(nodes)
    (nodes / NAME / "__pycache__").mkdir()
    (nodes / NAME / "__pycache__/x.pyc").touch()
    assert "up to date" in run(nodes)
    (package / "__init__.py").rename(package / "renamed.py")
    run(nodes)
    assert (names(nodes), names(nodes / NAME / "lib/sparge")) == ([NAME], ["renamed.py"])

    kept = {"example_workflows/mine.json": f"{NAME}.disabled", "README.md": f"{NAME}.2.disabled"}
    for file, backup in kept.items():
        (nodes / NAME / file).write_text("mine")
        assert backup in run(nodes)
    assert {(nodes / backup / file).read_text() for file, backup in kept.items()} == {"mine"}
    assert "up to date" in run(nodes)


def test_a_link_s_target_is_left_alone(nodes, package, tmp_path):
    run(nodes)
    (nodes / NAME).symlink_to((nodes / NAME).rename(tmp_path / "elsewhere"))
    (package / "__init__.py").write_text("second")
    run(nodes)
    assert (nodes / f"{NAME}.disabled/lib/sparge/__init__.py").read_text() == "first"
    assert (nodes / NAME / "lib/sparge/__init__.py").read_text() == "second"


@pytest.mark.parametrize("failing", ["a copy", "the last rename"])
def test_a_failure_leaves_the_earlier_node(nodes, package, monkeypatch, failing):
    def fail(*_):
        raise PermissionError(13, "Access is denied")

    run(nodes)
    (package / "__init__.py").write_text("second")
    rename = Path.rename
    if failing == "a copy":
        monkeypatch.setattr(shutil, "copyfile", fail)
    else:
        monkeypatch.setattr(Path, "rename", lambda x, y: (rename, fail)[x.name[0] == "."](x, y))
    assert "Access is denied. Close ComfyUI" in run(nodes, status=1)
    assert names(nodes) == [NAME]
    assert (nodes / NAME / "lib/sparge/__init__.py").read_text() == "first"


def test_a_hand_written_file_is_disabled_unless_it_does_more(nodes):
    files = {"a.py": f'\ufeff"""Mine."""\n# é\n{LINE}', "b.py": f"{LINE}X = 1", "c.py": ""}
    files |= {"a.py.disabled": "older", "d.py": f"{LINE}("}
    for name, text in files.items():
        (nodes / name).write_bytes(text.encode())
    assert "b.py has code of its own" in run(nodes)
    files["a.py.2.disabled"] = files.pop("a.py")
    assert {x.name: x.read_bytes().decode() for x in nodes.iterdir() if x.is_file()} == files


@pytest.mark.parametrize(
    ("place", "builds", "start", "extras"),
    [
        ("../python_embeded/python.exe", ("13.0", None), "-s -m pip install", ["-cuda"]),
        (".venv/Scripts/python.exe", ("12.8", None), "-m pip install", ["-cuda12"]),
        ("venv/bin/python", (None, "7.1"), "-m pip install", ["-hip"]),
        ("../.venv/bin/python", (None, None), "-m pip install", []),
    ],
)
def test_comfyui_s_python_gets_the_requirements_for_its_torch(nodes, place, builds, start, extras):
    said = fake_python(nodes.parent / place, builds=builds)
    run(nodes, "--")
    files = [f"-r {NODE}/requirements{x}.txt" for x in ("", *extras)]
    assert said.read_text().strip() == " ".join([start, *files])


def test_uv_serves_a_python_without_pip(nodes, tmp_path, monkeypatch):
    fake_python(python := tmp_path / "conda/python", has=["torch", "torchsde"])
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    assert "-m ensurepip" in run(nodes, "--python", python, status=1)
    said = fake_python(tmp_path / "bin/uv")
    run(nodes, "--python", python)
    assert said.read_text().startswith(f"pip install --python {python} -r")


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ({"has": ["pip", "torch"]}, "Pass --python"),
        ({"version": [3, 9]}, "is Python 3.9"),
        ({"builds": ["11.8", None]}, "needs CUDA 12 or 13"),
        ({}, "--skip-requirements: "),
        (None, "cannot run"),
    ],
)
def test_with_no_usable_python_nothing_is_installed(nodes, tmp_path, monkeypatch, answer, message):
    monkeypatch.setenv("FAIL", "1")
    fake_python(python := tmp_path / "python", **answer or {})
    if answer is None:
        python.write_bytes(b"MZ")
    assert message in run(nodes, "--python", python, status=1)
    assert names(nodes) == []


def test_the_metadata_are_those_of_sparge():
    tomllib = pytest.importorskip("tomllib")
    ours, node = (
        tomllib.loads((x / "pyproject.toml").read_text())["project"] for x in (ROOT, NODE)
    )
    assert re.fullmatch(r"\d+\.\d+\.\d+", node["version"])  # As the registry demands
    assert (node["name"], node["version"]) == (NAME, sparge.__version__)
    assert node["dependencies"] == (NODE / "requirements.txt").read_text().splitlines()
    assert set(node["dependencies"]) < set(ours["dependencies"])
    for extra in ("cuda", "cuda12", "hip"):
        lines = (NODE / f"requirements-{extra}.txt").read_text().splitlines()
        assert lines == ours["optional-dependencies"][extra]
    assert (NODE / "LICENSE").read_text() == (ROOT / "LICENSE").read_text()


def test_the_example_has_the_node_s_defaults():
    (path,) = NODE.glob("example_workflows/*.json")
    kind = comfyui.SpargeSparseAttention
    (node,) = [x for x in json.loads(path.read_text())["nodes"] if x["type"] == kind.__name__]
    _, method, *others = kind.INPUT_TYPES()["required"].values()
    assert node["widgets_values"] == [method[0][0], *(x[1]["default"] for x in others)]


def test_the_folder_works_when_copied_and_warns_of_another_sparge(nodes, monkeypatch, caplog):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    copied = shutil.copytree(NODE, nodes / "copied")
    found = runpy.run_path(copied / "__init__.py")["NODE_CLASS_MAPPINGS"]
    assert (found, caplog.messages) == (comfyui.NODE_CLASS_MAPPINGS, [])
    run(nodes)
    runpy.run_path(nodes / NAME / "__init__.py")
    assert f"another node has imported {sparge.__file__} first" in caplog.text


@pytest.mark.full("it imports torch in another process")
def test_the_installed_folder_needs_only_its_requirements(nodes, monkeypatch):
    monkeypatch.setattr(install, "PACKAGES", ALL_PACKAGES)
    run(nodes)
    code = f"""
import runpy, sys
sys.modules |= dict.fromkeys(["click", "matplotlib", "PIL", "psutil", "safetensors"])
assert len(runpy.run_path({str(nodes / NAME / "__init__.py")!r})["NODE_CLASS_MAPPINGS"]) == 2
import hip_kernels, host_ref, sparge, torch
assert all("{NAME}" in x.__file__ for x in (hip_kernels, host_ref, sparge))
qkv = torch.randn(3, 1, 1, 600, 64).bfloat16()
sparge.attention(*qkv, sparge.Within(0.1), precision="int8_fp8")
"""
    environment = os.environ | {"PYTHONPATH": str(ROOT)}  # The copy comes before an installed one.
    subprocess.run([sys.executable, "-c", code], cwd=nodes, env=environment, check=True)
