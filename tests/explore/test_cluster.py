"""Dask's part, with tasks that cost nothing."""

import os
import socket

import psutil
import pytest
from distributed import Client

from nearfab.core.errors import BadInput
from nearfab.explore import cluster
from nearfab.explore.cluster import TaskFailed, connected, worker_specs
from tests.explore.clusters import Processes, until

DATASET = {"images": b"pixels"}


def results(pool, *tasks):
    found = {}
    for index, task in enumerate(tasks):
        pool.submit(lambda result, index=index: found.update({index: result}), task)
    pool.finish()
    return [found[index] for index in range(len(tasks))]


def listening():
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    sockets = (each for process in processes for each in process.net_connections())
    return {each.laddr for each in sockets if each.status == psutil.CONN_LISTEN}


def test_the_local_cluster_is_private_and_outlives_failed_tasks(tmp_path):
    died = tmp_path / "died"

    def dies_once(dataset):
        if not died.exists():
            died.touch()
            os._exit(1)
        return (dataset / "images").read_bytes()

    before = listening()
    with connected(None, 1, "sweep", DATASET) as pool:
        assert {address.ip for address in listening() - before} == {"127.0.0.1"}
        with pytest.raises(OSError):
            Client(pool._client.scheduler.address.replace("tls:", "tcp:"), timeout=0.5)
        failure, survivor = results(pool, lambda dataset: 1 / 0, dies_once)
    assert isinstance(failure, TaskFailed)
    assert "ZeroDivisionError" in str(failure)
    assert survivor == b"pixels"


def test_a_worker_of_another_version_is_refused(tmp_path):
    described = tmp_path / "old/nearfab-0.0.1.dist-info/METADATA"
    described.parent.mkdir(parents=True)
    described.write_text("Name: nearfab\nVersion: 0.0.1\n")
    paths = os.pathsep.join([str(tmp_path / "old"), os.environ.get("PYTHONPATH", "")])
    with Processes() as processes:
        client = processes.scheduler(tmp_path)
        address, old = client.scheduler.address, os.environ | {"PYTHONPATH": paths}
        with connected(address, None, "sweep", DATASET):
            late = processes.worker(client, "late", tmp_path, env=old)
            until(lambda: late.poll() is not None)
        processes.worker(client, "early", tmp_path, env=old)
        client.wait_for_workers(1, timeout=120)
        with pytest.raises(BadInput, match=r"has nearfab 0\.0\.1"):
            connected(address, None, "sweep", DATASET).__enter__()


def test_a_scheduler_that_does_not_answer_is_bad_input():
    with (
        socket.socket() as silent,
        cluster.dask.config.set({"distributed.comm.timeouts.connect": 0.2}),
    ):
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(BadInput, match="No Dask scheduler"):
            connected(f"127.0.0.1:{silent.getsockname()[1]}", None, "sweep", {}).__enter__()


def test_each_gpu_has_one_worker_and_the_other_workers_have_none(monkeypatch):
    monkeypatch.setattr(cluster, "CPU_COUNT", 4)
    monkeypatch.setattr(cluster, "MEMORY_LIMIT", 2**40)
    specs = worker_specs(None, ["3", "5"])
    devices = {name: spec["CUDA_VISIBLE_DEVICES"] for name, spec in specs.items()}
    assert devices == {"gpu0": "3", "gpu1": "5", "cpu0": "", "cpu1": ""}
    assert list(worker_specs(1, ["3", "5"])) == ["gpu0"]
    monkeypatch.setattr(cluster, "MEMORY_LIMIT", 2**30)
    assert list(worker_specs(None, [])) == ["cpu0"]
