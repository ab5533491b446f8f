"""Finds the Python that runs a ComfyUI, and installs the node's requirements in it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from click import ClickException

# Of the portable build for Windows, and of virtual environments
_PLACES = [
    "python_embeded/python.exe",
    *(f"{x}/{y}" for x in (".venv", "venv") for y in ("bin/python", "Scripts/python.exe")),
]
_PROBE = """
import importlib.util, json, sys
has = [x for x in ("pip", "torch", "torchsde") if importlib.util.find_spec(x)]
built = __import__("torch").version if "torch" in has else None
print(json.dumps([sys.version_info[:2], has, built and built.cuda, built and built.hip]))
"""


class Python(NamedTuple):
    command: list[str]
    version: list[int]
    packages: list[str]  # Those that it has, of the probe's
    cuda: str | None  # The versions that its torch is built on
    hip: str | None

    def requirement_files(self) -> list[str]:
        extra = "hip" if self.hip else None
        if self.cuda:
            extra = {"12": "cuda12", "13": "cuda"}.get(self.cuda.partition(".")[0])
            if extra is None:
                raise ClickException(
                    f"The torch of {self.command[0]} is built on CUDA {self.cuda}, but sparge "
                    "needs CUDA 12 or 13. Install such a build of torch."
                )
        return ["requirements.txt", *[f"requirements-{extra}.txt"] * bool(extra)]

    def install_requirements(self, node: Path) -> None:
        files = [x for name in self.requirement_files() for x in ("-r", str(node / name))]
        if "pip" in self.packages:
            command = [*self.command, "-m", "pip", "install", *files]
        elif uv := shutil.which("uv"):
            command = [uv, "pip", "install", "--python", self.command[0], *files]
        else:
            raise ClickException(
                f"{self.command[0]} has no pip, and uv is not on the PATH. Run it with "
                "-m ensurepip, and then this command again."
            )
        # pip prints paths, whose letters the code page of a pipe on Windows may lack.
        environment = {"PYTHONIOENCODING": ":backslashreplace", **os.environ}
        if subprocess.run(command, env=environment, check=False).returncode:
            raise ClickException(
                "The requirements could not be installed, so the node was not. Fix the error "
                "above, or install them yourself and pass --skip-requirements: "
                f"{subprocess.list2cmdline(command)}"
            )


def find_python(comfyui: Path, given: Path | None) -> Python:
    """The given one, or the first with ComfyUI's packages: in its folder, beside it, or ours."""
    nearby = [x / y for x in (comfyui, comfyui.parent) for y in _PLACES if (x / y).is_file()]
    paths = [given] if given else [*nearby, Path(sys.executable)]
    for python in map(_probe, paths):
        if {"torch", "torchsde"} <= set(python.packages):  # Little else needs the second.
            if python.version < [3, 10]:
                raise ClickException(
                    f"{python.command[0]} is Python {'.'.join(map(str, python.version))}, but "
                    "sparge needs 3.10 or later. Run ComfyUI with a newer one."
                )
            return python
    raise ClickException(
        f"ComfyUI's packages, torch and torchsde, are not in {' or '.join(map(str, paths))}. "
        "Pass --python with the python that runs ComfyUI."
    )


def _probe(path: Path) -> Python:
    # The portable build starts ComfyUI without the user's own packages.
    command = [str(path), *["-s"] * (path.parent.name == "python_embeded")]
    try:
        result = subprocess.run([*command, "-c", _PROBE], capture_output=True, check=True)
        return Python(command, *json.loads(result.stdout.splitlines()[-1]))
    except (OSError, subprocess.CalledProcessError, ValueError, IndexError) as error:
        said = (getattr(error, "stderr", None) or b"").decode(errors="replace").splitlines()
        cause = said[-1] if said else getattr(error, "strerror", None) or "it gives no answer"
        raise ClickException(
            f"{path} cannot run or import torch: {cause}. Pass --python with the python that runs "
            "ComfyUI, or --skip-requirements."
        ) from error
