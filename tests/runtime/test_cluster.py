"""What a rank takes from its machine: the network interface, the GPU of each thread, and vLLM's environment."""

import asyncio
import os
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.distributed as dist

from oneloop import UserError
from oneloop.engines.vllm import vllm_quirks, vllm_start
from oneloop.runtime import network_interface, ranks
from oneloop.runtime.faults.async_calls import BackgroundCall
from oneloop.runtime.faults.time_limits import Limit
from oneloop.runtime.faults.workers import Job, Workers
from tests.support.ranks import Ranks, in_group

# By rank: the node's interfaces, and the source address of each route. The master's own name resolves to loopback.
NODES = [
    (
        {"lo": ["127.0.0.1"], "docker0": ["172.17.0.1"], "eth1": ["192.0.2.1"]},
        {"master": "127.0.0.1", "192.0.2.2": "192.0.2.1"},
    ),
    ({"lo": ["127.0.0.1"], "eth0": ["198.51.100.2"], "ib0": ["192.0.2.2"]}, {"master": "192.0.2.2"}),
]


@pytest.fixture
def environment(monkeypatch):
    """A copy, so that what the code under test sets is forgotten."""
    monkeypatch.setattr(os, "environ", dict(os.environ))
    return os.environ


@pytest.fixture
def chosen_interface(monkeypatch, environment):
    """Play one rank of two, on a made-up node. Call it for rank 1 first, since the master waits for its address."""
    store = dist.HashStore()

    def choose(rank, interfaces, routes, **variables):
        table = {name: [SimpleNamespace(address=address) for address in held] for name, held in interfaces.items()}
        monkeypatch.setattr(psutil, "net_if_addrs", lambda: table)
        monkeypatch.setattr(network_interface, "_local_address_towards", routes.__getitem__)
        environment.pop("GLOO_SOCKET_IFNAME", None)
        environment.update({"MASTER_ADDR": "master", "LOCAL_WORLD_SIZE": "1"} | variables)
        network_interface.choose_for_gloo(store, rank, 2)
        return environment.get("GLOO_SOCKET_IFNAME")

    return choose


def test_gloo_takes_the_interface_between_the_nodes(chosen_interface):
    assert chosen_interface(1, *NODES[1]) == "ib0"
    assert chosen_interface(0, *NODES[0]) == "eth1"


def test_a_users_interface_wins_also_on_one_node_only(chosen_interface):
    assert chosen_interface(1, *NODES[1], GLOO_SOCKET_IFNAME="eth0") == "eth0"
    assert chosen_interface(0, *NODES[0]) == "eth1"


def test_gloo_is_left_alone_on_one_node(chosen_interface):
    assert chosen_interface(1, *NODES[1], LOCAL_WORLD_SIZE="2") is None


def test_gloo_is_never_sent_to_the_loopback_interface(chosen_interface, capsys):
    assert chosen_interface(1, {"lo": ["127.0.0.1", "192.0.2.2"]}, {"master": "192.0.2.2"}) is None
    assert "set GLOO_SOCKET_IFNAME" in capsys.readouterr().err


def call_loopback_another_node():
    network_interface._is_loopback = lambda address: False
    network_interface._interface_with = {"127.0.0.1": "lo"}.get
    del os.environ["GLOO_SOCKET_IFNAME"]


def gather_the_interfaces():
    assert ranks.all_gather(os.environ.get("GLOO_SOCKET_IFNAME")) == ["lo", "lo"]


def test_ranks_choose_their_interface_as_they_join():
    in_group(gather_the_interfaces, world=2, setup=[call_loopback_another_node])


def look_at_the_gpu_from_each_thread():
    """As in CUDA, the current device is a thread's, and at first GPU 0."""
    current, process = threading.local(), os.getpid()

    def set_device(device):
        assert os.getpid() == process, "Cannot re-initialize CUDA in forked subprocess"
        current.index = device.index

    def gpu():
        return getattr(current, "index", 0)

    async def async_reward():
        return gpu(), await asyncio.to_thread(gpu)

    torch.cuda.is_available, torch.cuda.device_count, torch.cuda.set_device = lambda: True, lambda: 4, set_device
    dist.init_process_group = lambda *_, **__: None
    ranks.start()

    assert gpu() == 3
    assert BackgroundCall(Limit(), async_reward()).result() == (3, 3)
    workers, outcomes = Workers(2), []
    workers.submit("episode", Job(gpu, Limit()))
    while workers.is_busy:
        outcomes += workers.poll(wait=True)
    assert [outcome.value for _, outcome in outcomes] == [3]
    assert ThreadPoolExecutor(1).submit(lambda: (gpu(), sys.getprofile())).result() == (3, None)

    if os.fork() == 0:  # as `multiprocessing` does, whose queues then start a thread
        ran = threading.Event()
        thread = threading.Thread(target=ran.set)
        thread.start()
        thread.join()
        os._exit(0 if ran.is_set() else 1)
    assert os.wait()[1] == 0


def test_every_thread_is_on_the_ranks_gpu():
    Ranks(look_at_the_gpu_from_each_thread, env={"LOCAL_RANK": "3"}).wait().succeeded()


def pretend_vllm_knows(monkeypatch, *variables):
    envs = SimpleNamespace(environment_variables=dict.fromkeys(variables))
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(envs=envs))


def test_vllm_reloads_layer_by_layer_or_not_at_all(monkeypatch, environment):
    pretend_vllm_knows(monkeypatch)
    vllm_start.set_environment()
    assert "VLLM_RELOAD_MODE" not in environment

    pretend_vllm_knows(monkeypatch, "VLLM_RELOAD_MODE")
    vllm_start.set_environment()
    assert environment["VLLM_RELOAD_MODE"] == "layerwise"
    for mode in ("auto", "direct"):
        environment["VLLM_RELOAD_MODE"] = mode
        with pytest.raises(UserError, match=f"VLLM_RELOAD_MODE is '{mode}'"):
            vllm_start.set_environment()


def test_a_class_that_vllm_rewrote_can_still_be_built():
    class Decoder(torch.nn.Module):
        __module__ = "transformers.models.made_up"

        def __init__(self, config):
            super().__init__()

        def forward(self):
            return "stock"

    stock_classes = vllm_quirks.StockClasses(Decoder("config"))
    Decoder.__bases__ += (type("CompileWrapper", (), {}),)
    Decoder.__call__ = lambda self: "compiled"
    Decoder.__new__ = lambda cls, *_: object.__new__(cls)
    in_vllm = Decoder("config")
    stock_classes.restore(in_vllm)
    assert (Decoder("config")(), in_vllm()) == ("stock", "compiled")


def test_vllm_finds_the_programs_of_an_environment_that_is_not_activated(monkeypatch, environment, tmp_path):
    pretend_vllm_knows(monkeypatch)
    environment["PATH"] = str(tmp_path)
    vllm_start.set_environment()
    assert shutil.which("torchrun")
    assert os.get_exec_path()[0] == str(tmp_path)
