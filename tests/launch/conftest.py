import pytest

from oneloop.launch import sweep
from oneloop.launch.state import is_live
from tests.support.sweeps import Launcher


@pytest.fixture
def launcher(trial):
    base = trial({"train": {"steps": 4}, "checkpoint": {"every": 1}})
    own = Launcher(base)
    own.base = base
    yield own
    if is_live(own.folder):
        sweep.stop(own.folder, force=True)
