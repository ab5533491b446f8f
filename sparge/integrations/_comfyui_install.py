"""`sparge-comfyui`: puts the node's folder, with a copy of sparge, into a ComfyUI."""

import ast
import hashlib
import os
import shutil
import uuid
from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path

import click

from sparge.integrations._comfyui_python import find_python

NAME = "sparge-attention"
NODE = Path(__file__).with_name("_comfyui_node")
PACKAGES = [Path(__file__).parents[2] / x for x in ("sparge", "host_ref", "hip_kernels")]
_DIGEST = ".sparge-digest"  # Of the files as they were installed, to tell if a user changed any
_MODULE = "sparge.integrations.comfyui"
_say = partial(click.echo, err=True)  # stdout may have a code page that lacks a path's letters.


def find_comfyui(folder: Path) -> Path:
    """The folder that holds `custom_nodes`: a checkout, or the data of ComfyUI Desktop."""
    above = [folder.parent] * (folder.name == "custom_nodes")
    for path in (folder, folder / "ComfyUI", *above):
        is_checkout = (path / "comfy").is_dir() and (path / "main.py").is_file()
        if is_checkout or ((path / "custom_nodes").is_dir() and (path / "models").is_dir()):
            return path
    raise click.ClickException(
        f"{folder} is not ComfyUI's folder. Give the one with main.py and comfy, the one with "
        "custom_nodes and models, or that of the portable build."
    )


def install_node(custom_nodes: Path) -> None:
    """ComfyUI never finds half a node, since it skips a folder whose name ends in `.disabled`."""
    target = custom_nodes / NAME
    staged = custom_nodes / f".{uuid.uuid4().hex[:8]}.disabled"
    try:
        _copy(NODE, staged)
        for package in PACKAGES:
            _copy(package, staged / "lib" / package.name)
        (staged / _DIGEST).write_bytes(digest := _digest_of(staged))
        if target.is_dir() and _digest_of(target) == digest:
            return _say(f"{target} is up to date.")
        _swap(staged, target)
    finally:
        shutil.rmtree(staged, ignore_errors=True)
    _say(f"Installed {target}.")


def _swap(staged: Path, target: Path) -> None:
    if not os.path.lexists(target):
        staged.rename(target)
        return
    is_ours, old = _is_as_installed(target), _disable(target)
    try:
        staged.rename(target)
    except BaseException:
        old.rename(target)
        raise
    if is_ours:
        shutil.rmtree(old, ignore_errors=True)
    if os.path.lexists(old):
        _say(f"The earlier {target.name} is kept as {old}. Delete it if you do not need it.")


def disable_node_files(custom_nodes: Path) -> None:
    """A file that imports the nodes could load another sparge first. One that does more stays."""
    for path in sorted(custom_nodes.glob("*.py")):
        if not path.is_file() or _MODULE.encode() not in (source := path.read_bytes()):
            continue
        if _only_imports_the_nodes(source):
            _say(f"{path.name} is no longer needed, and is now {_disable(path).name}.")
        else:
            _say(f"{path.name} has code of its own, and stays. It may load another sparge first.")


def _only_imports_the_nodes(source: bytes) -> bool:
    try:
        module = ast.parse(source)
    except (SyntaxError, ValueError):
        return False
    statements = module.body[ast.get_docstring(module) is not None :]
    return all(isinstance(x, ast.ImportFrom) and x.module == _MODULE for x in statements)


def _disable(path: Path) -> Path:
    names = (path.with_name(f"{path.name}{f'.{i}' * (i > 1)}.disabled") for i in count(1))
    return path.rename(next(x for x in names if not os.path.lexists(x)))


def _files(folder: Path) -> Iterator[Path]:
    paths = sorted(x.relative_to(folder) for x in folder.rglob("*") if not x.is_dir())
    return (x for x in paths if "__pycache__" not in x.parts and x != Path(_DIGEST))


def _copy(source: Path, target: Path) -> None:
    """Without the permissions, since a package may be installed read-only."""
    for path in _files(source):
        (target / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / path, target / path)


def _digest_of(folder: Path) -> bytes:
    digest = hashlib.sha256()
    for path in _files(folder):
        data = (folder / path).read_bytes() if (folder / path).is_file() else b""  # A dead link
        digest.update(os.fsencode(path.as_posix()) + b"\0" + hashlib.sha256(data).digest())
    return digest.hexdigest().encode()


def _is_as_installed(folder: Path) -> bool:
    stamp = folder / _DIGEST
    is_plain = stamp.is_file() and not any(x.is_symlink() for x in (folder, *folder.rglob("*")))
    return is_plain and stamp.read_bytes() == _digest_of(folder)


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "--python",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="The python that runs ComfyUI.  [default: the one in FOLDER or beside it, or this one]",
)
@click.option("--skip-requirements", is_flag=True, help="Install nothing in that python.")
def main(folder: Path, python: Path | None, skip_requirements: bool) -> None:
    """Install or update sparge's nodes in the ComfyUI at FOLDER."""
    try:
        comfyui = find_comfyui(Path(os.path.abspath(folder)))
        if not skip_requirements:
            found = find_python(comfyui, python and python.absolute())
            _say(f"Installing the requirements in {found.command[0]}.")
            found.install_requirements(NODE)
        install_node(comfyui / "custom_nodes")
        disable_node_files(comfyui / "custom_nodes")
    except OSError as error:
        raise click.ClickException(
            f"{error}. Close ComfyUI, check that you may write to its folder, and run this again."
        ) from error
    _say('Restart ComfyUI, and add the node "Sparse attention within an error (sparge)".')


if __name__ == "__main__":
    main()
