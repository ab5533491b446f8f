"""Runs a function on several processes of this machine, over gloo."""

import importlib
import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

ROOT = Path(__file__).parents[3]


def on_ranks(count, function, folder, *arguments, paths=()):
    """Each process calls `function(*arguments)`, in one group. A failure there fails here."""
    module = Path(function.__code__.co_filename).relative_to(ROOT).with_suffix("")
    command = [sys.executable, "-m", __name__, ".".join(module.parts), function.__name__]
    search = os.pathsep.join(map(str, [ROOT, *paths, *sys.path]))
    shared = {"WORLD_SIZE": str(count), "PYTHONPATH": search, "GLOO_SOCKET_IFNAME": "lo"}
    logs = [folder / f"rank{rank}.log" for rank in range(count)]
    processes = []
    try:
        for rank, log in enumerate(logs):
            with log.open("w") as file:
                own = os.environ | shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
                line = [*command, folder / "store", *arguments]
                processes.append(subprocess.Popen(line, env=own, stdout=file, stderr=file))
        codes = [process.wait(600) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(codes), "\n".join(log.read_text() for log in logs)


if __name__ == "__main__":
    _, module, name, store, *arguments = sys.argv
    function = getattr(importlib.import_module(module), name)
    place = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=300), **place)
    function(*arguments)
    dist.barrier()
    dist.destroy_process_group()
