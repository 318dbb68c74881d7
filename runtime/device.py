"""The device: whether it is the one that the user meant, copies to it, and its memory."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from oneloop.runtime.errors import UserError


def check_gpus_are_used() -> None:
    """Refuse to run on the CPU beside GPUs, unless they were hidden on purpose."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")
    if torch.cuda.is_available() or is_hidden or not shutil.which("nvidia-smi"):
        return
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True)
    said = answer.stdout.strip().partition("\n")[0]
    if not answer.returncode and said:
        name, _, driver = said.rpartition(", ")
        cause = f"torch {torch.__version__} is a build without CUDA. Install a CUDA build"
        if torch.version.cuda:
            cause = (
                f"torch, built for CUDA {torch.version.cuda}, finds none. Either the driver ({driver}) is too old "
                f"for that, or CUDA_VISIBLE_DEVICES ({os.environ.get('CUDA_VISIBLE_DEVICES', 'unset')}) is wrong"
            )
        problem = f"This machine has a GPU ({name}), but {cause}."
    elif "version mismatch" in said:
        problem = f"This machine's GPU driver does not work, and may need a restart. nvidia-smi says: {said}"
    else:
        return  # the tool is installed, as on a login node, and there is no GPU
    raise UserError(f'{problem}\nTo run on the CPU, set CUDA_VISIBLE_DEVICES="".')


def use_gpu_in_all_threads(gpu: torch.device) -> None:
    """Make `gpu` the current device of this thread, and of every thread that Python starts from now on.

    CUDA starts each new thread on GPU 0. Users' code runs on the rewards' event loop, on the tools' threads, in
    `asyncio.to_thread` and in thread pools that it makes itself. A profile function is the one hook into all of them.
    """
    process, profiler = os.getpid(), threading.getprofile()

    def on_first_call(*_: object) -> None:
        sys.setprofile(profiler)  # so this runs once in a thread, and costs nothing after that
        if os.getpid() == process:  # a forked child cannot use CUDA, and `set_device` would raise there
            torch.cuda.set_device(gpu)

    torch.cuda.set_device(gpu)
    threading.setprofile(on_first_call)


CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def host_memory() -> int:
    """Return the bytes of host memory that this node's ranks share: all of it, or their cgroup's limit if lower."""
    return min([psutil.virtual_memory().total, *_cgroup_limits()])


def _cgroup_limits() -> Iterator[int]:
    """Of this process's group and of those above it, in either version of cgroups."""
    groups = OWN_CGROUPS.read_text() if OWN_CGROUPS.exists() else ""
    for controller, group in re.findall(r"(?m)^\d+:(memory|):/(.*)", groups):
        for folder in (Path(group), *Path(group).parents):
            file = CGROUPS / controller / folder / ("memory.limit_in_bytes" if controller else "memory.max")
            with contextlib.suppress(OSError, ValueError):  # not there, or "max"
                yield int(file.read_text())
