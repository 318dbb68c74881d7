"""The device: whether it is the one that the user meant, copies to it, and its memory."""

import os
import resource
import shutil
import subprocess

import numpy as np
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


def upload(values: np.ndarray, device: torch.device) -> torch.Tensor:
    """Without a wait. A plain copy to a GPU first waits for all the work that is queued there."""
    tensor = torch.from_numpy(values)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def memory_in_use() -> int:
    """torch's allocations on CUDA, else the process's resident memory."""
    return torch.cuda.memory_allocated() if torch.cuda.is_available() else psutil.Process().memory_info().rss


def peak_memory() -> int:
    """The most of `memory_in_use` so far."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
