"""Python commands without Python's start-up, for code under test that starts processes of its own."""

import gc
import itertools
import os
import runpy
import signal
import subprocess
import sys
import traceback

import torch


class WarmPopen(subprocess.Popen):
    """Runs `python -u SCRIPT` or `python -u -m MODULE` in a fork of this process, which has imported torch.

    Popen still makes the child, so its id, session, folder, output and exit status are the real ones.
    """

    def __init__(self, args, *, env=None, pass_fds=(), **options):
        if list(args[:2]) == [sys.executable, "-u"]:
            environment = dict(os.environ if env is None else env)
            options["preexec_fn"] = lambda: _become(list(args[2:]), environment, pass_fds)
        super().__init__(args, env=env, pass_fds=pass_fds, **options)


def start_warm():
    """For this process and all its descendants."""
    from torch.distributed.elastic.multiprocessing.subprocess_handler import subprocess_handler

    subprocess.Popen = subprocess_handler.Popen = WarmPopen


def _become(words, environment, kept):
    """What exec would do, then what the interpreter would. Closing Popen's own pipe lets the parent go on."""
    status = 0
    try:
        edges = [2, *sorted(kept), os.sysconf("SC_OPEN_MAX")]
        for low, high in itertools.pairwise(edges):
            os.closerange(low + 1, high)
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP, signal.SIGQUIT):
            signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        os.environ.clear()
        os.environ.update(environment)
        gc.freeze()  # the parent's garbage must not close descriptors that have since been reused
        gc.enable()
        torch.set_num_threads(torch.get_num_threads())  # a fork drops its pool, which threads would race to renew
        run, sys.argv = (runpy.run_module, words[1:]) if words[0] == "-m" else (runpy.run_path, words)
        sys.modules.pop(sys.argv[0], None)
        run(sys.argv[0], run_name="__main__")
    except BaseException:
        traceback.print_exc()
        status = 1
    finally:
        os._exit(status)
