import functools
import gc
import itertools
import os
import sys
from pathlib import Path

import pytest

from tests.support import on_gpu

# Ranks talk over loopback alone, and many share two cores.
os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
# The fork server ignores pytest's own additions to the path.
os.environ["PYTHONPATH"] = str(Path(__file__).parents[1])
# Tolerances are set for fp32. Only `make test-gpu` sees a GPU, and benchmarks/gpu_check.sh covers bf16 there.
os.environ |= on_gpu.CUDA_ENVIRONMENT if on_gpu.ON_CUDA else {"CUDA_VISIBLE_DEVICES": ""}

gc.set_threshold(50_000)  # or the collector walks all of torch again and again


def pytest_configure(config):
    if on_gpu.DEVICE not in on_gpu.DEVICES:
        raise pytest.UsageError(f"ONELOOP_TEST_DEVICE is {on_gpu.DEVICE!r}, not one of {', '.join(on_gpu.DEVICES)}.")
    is_xdist_worker = hasattr(config, "workerinput")
    if on_gpu.ON_CUDA and not is_xdist_worker:
        on_gpu.require_cuda()


def pytest_collection_modifyitems(config, items):
    if on_gpu.IS_GPU_SUITE:
        items[:], others = on_gpu.select(items)
        config.hook.pytest_deselected(items=others)


def pytest_collection_finish():
    gc.freeze()  # What the test modules have imported stays, so no collection needs to walk it.


# Fixtures import torch themselves, since the process that only hands out the tests reads this file too.


@pytest.fixture(scope="session", autouse=True)
def pools():
    from tests.support.pool import close_pools

    yield
    close_pools()


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    """Loading a user's file puts its folder on the path, which the ranks of later tests would inherit."""
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(name)` is the folder of a random model from tests/support/models.py."""
    from tests.support import plain
    from tests.support.models import write_model

    @functools.cache
    def folder(name="llama", seed=0):
        written = write_model(tmp_path_factory.mktemp(name), name, seed)
        plain.UNCHANGING.add(written)
        return written

    return folder


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """`published(name)` is the folder of a random model from tests/support/families.py."""
    from tests.support.families import write_family

    return functools.cache(lambda name: write_family(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """`seeing(name)` is the folder of a random model with a real processor, from tests/support/vision.py."""
    from tests.support.vision import write_vision_model

    return functools.cache(lambda name, seed=0: write_vision_model(tmp_path_factory.mktemp(name), name, seed))


@pytest.fixture(scope="session")
def caller(tmp_path_factory):
    """`caller()` is the folder of a random model that calls tools, from tests/support/callers.py."""
    from tests.support.callers import write_caller

    return functools.cache(lambda *calls, **options: write_caller(tmp_path_factory.mktemp("caller"), *calls, **options))


@pytest.fixture(scope="session")
def adapter(tiny, tmp_path_factory):
    """A non-zero adapter on `tiny()`."""
    from tests.support import plain

    return plain.write_adapter(tmp_path_factory.mktemp("adapter"), tiny())


@pytest.fixture
def trial(tiny, tmp_path):
    """`trial(*layers, model=...)` writes a config for the real trainer."""
    from tests.support.runs import Trial

    numbers = itertools.count()
    return lambda *layers, model=None: Trial(tmp_path / f"trial-{next(numbers)}", model or tiny(), *layers)


@pytest.fixture(scope="session")
def public_data():
    if not (folder := os.environ.get("ONELOOP_TEST_DATA")):
        pytest.skip("ONELOOP_TEST_DATA does not name a folder with gsm8k/, humaneval/ and conversations/")
    return Path(folder)
