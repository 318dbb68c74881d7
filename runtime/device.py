"""The machine's hardware: check that its GPUs are used, select this rank's GPU, and find the size of host memory."""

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

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
RUNS_PER_GPU_VARIABLE = "ONELOOP_RUNS_PER_GPU"  # A sweep sets it to its `variants_per_gpu`.


def check_gpus_are_usable() -> None:
    """Raise `UserError` if nvidia-smi shows a GPU that torch cannot use, or a driver version mismatch.

    Nothing is checked if the user has hidden all GPUs with CUDA_VISIBLE_DEVICES.
    """
    are_gpus_hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")
    if torch.cuda.is_available() or are_gpus_hidden or not shutil.which("nvidia-smi"):
        return
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    result = subprocess.run(command, capture_output=True, text=True)
    first_line = result.stdout.strip().partition("\n")[0]
    if result.returncode == 0 and first_line:
        gpu_name, _, driver = first_line.rpartition(", ")
        if torch.version.cuda:
            cause = (
                f"torch, built for CUDA {torch.version.cuda}, finds none. Either the driver ({driver}) is too old "
                f"for that, or CUDA_VISIBLE_DEVICES ({os.environ.get('CUDA_VISIBLE_DEVICES', 'unset')}) is wrong"
            )
        else:
            cause = f"torch {torch.__version__} is a build without CUDA. Install a CUDA build"
        problem = f"This machine has a GPU ({gpu_name}), but {cause}."
    elif "version mismatch" in first_line:
        problem = f"This machine's GPU driver does not work, and may need a restart. nvidia-smi says: {first_line}"
    else:
        return  # nvidia-smi is installed but there is no GPU, as on a login node.
    raise UserError(f'{problem}\nTo run on the CPU, set CUDA_VISIBLE_DEVICES="".')


def use_gpu_in_all_threads(gpu: torch.device) -> None:
    """Make `gpu` the current CUDA device of this thread, and of every thread that Python starts from now on.

    CUDA starts each new thread on GPU 0, and users' code may run on any thread. So this installs a
    `threading.setprofile` hook, which sets the device once in each new thread.
    """
    rank_pid = os.getpid()
    previous_profiler = threading.getprofile()

    def on_first_call(*_: object) -> None:
        sys.setprofile(previous_profiler)  # So this hook runs once in each thread, and costs nothing after that.
        if os.getpid() == rank_pid:  # A forked child cannot use CUDA, and `set_device` would raise there.
            torch.cuda.set_device(gpu)

    torch.cuda.set_device(gpu)
    threading.setprofile(on_first_call)


def runs_per_gpu() -> int:
    """Return how many runs share each of this run's GPUs. Each may use an equal share of the GPU's memory."""
    text = os.environ.get(RUNS_PER_GPU_VARIABLE) or "1"
    if not text.isdecimal() or int(text) == 0:
        raise UserError(f"{RUNS_PER_GPU_VARIABLE} must be a positive whole number, and is {text!r}.")
    return int(text)


def keep_to_share_of_gpu(gpu: torch.device) -> None:
    """If runs share the GPU, cap torch's allocator at this run's share, so that its cache cannot starve the others."""
    if runs_per_gpu() > 1:
        torch.cuda.set_per_process_memory_fraction(1 / runs_per_gpu(), gpu)


def host_memory() -> int:
    """Return the bytes of host memory that this node's ranks share: all of it, or their cgroup's limit if lower."""
    return min([psutil.virtual_memory().total, *_cgroup_limits()])


def _cgroup_limits() -> Iterator[int]:
    """Yield the memory limits, in bytes, of this process's cgroup and of its ancestors, under cgroups v1 or v2."""
    memberships = OWN_CGROUPS.read_text() if OWN_CGROUPS.exists() else ""
    for controller, group in re.findall(r"(?m)^\d+:(memory|):/(.*)", memberships):
        file_name = "memory.limit_in_bytes" if controller else "memory.max"  # Version 2 names no controller.
        for folder in (Path(group), *Path(group).parents):
            with contextlib.suppress(OSError, ValueError):  # The file may be missing, or say "max".
                yield int((CGROUPS / controller / folder / file_name).read_text())
