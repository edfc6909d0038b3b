"""A real Dask scheduler and two workers, each a process on the loopback interface."""

import json
import os
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

import lamella
from lamella.batch import Summary, run
from tests.support.small_models import parse

pytestmark = pytest.mark.slow

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


def wait_until(condition):
    deadline = time.monotonic() + 600  # It only ends a hang.
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


class Cluster:
    def __init__(self, folder):
        self.folder, self.processes = folder, {}

    def start(self, name, program, *arguments):
        # The debug dial makes each compile print its steps.
        environment = os.environ | {"LAMELLA_DEBUG": "1", "TMPDIR": str(self.folder)}
        command = [sys.executable, "-m", "dask", program, *arguments, *LOOPBACK]
        with (self.folder / f"{name}.log").open("w") as log:
            self.processes[name] = subprocess.Popen(
                command, cwd=self.folder, env=environment, stdout=log, stderr=log
            )

    def start_scheduler(self):
        self.start("scheduler", "scheduler", "--port", "0", "--scheduler-file", "scheduler.json")
        file, process = self.folder / "scheduler.json", self.processes["scheduler"]

        def is_written():
            assert process.poll() is None
            return file.exists() and file.read_text().endswith("\n}")

        wait_until(is_written)
        self.address = json.loads(file.read_text())["address"]

    def start_workers(self, *names):
        from distributed import Client

        for name in names:
            self.start(name, "worker", self.address, "--no-nanny", "--nthreads", "2")
        with Client(self.address, timeout=600) as client:
            client.wait_for_workers(len(names), timeout=600)

    def compiles(self, name):
        return (self.folder / f"{name}.log").read_text().count("lamella: cpu formula")


@pytest.fixture
def cluster(tmp_path_factory):
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    try:
        cluster.start_scheduler()
        yield cluster
    finally:
        for process in cluster.processes.values():
            process.kill()
            process.wait()


def test_a_job_survives_the_death_of_one_of_two_workers(job, cluster):
    cluster.start_workers("victim", "survivor")
    job.fill(200)
    (job.inputs / "bad.png").write_text("not a picture")
    victim, killed_at = cluster.processes["victim"], []

    def kill_in_mid_job(what, done, total):
        if done >= 20 and not killed_at:
            wait_until(lambda: cluster.compiles("victim"))
            victim.kill()
            killed_at.append(done)

    summary = run(*job.arguments, scheduler=cluster.address, progress=kill_in_mid_job)
    failures = (job.out / "failures.jsonl").read_text()
    assert summary == Summary(computed=200, failed=1), failures
    assert killed_at[0] < 200
    job.check(200)
    assert (cluster.compiles("victim"), cluster.compiles("survivor")) == (1, 1)
    assert "bad.png" in failures
    assert run(*job.arguments) == Summary(skipped=200, failed=1)

    blocked = parse("(float[n, 4] x) => (float[n, 4] y) { y = x.Mystery(x) }").SerializeToString()
    with pytest.raises(lamella.UnsupportedError, match="Mystery"):
        run(blocked, job.inputs, job.out.with_name("blocked"), scheduler=cluster.address)


def test_a_job_ends_with_its_scheduler_and_can_be_resumed(job, cluster):
    cluster.start_workers("worker")
    job.fill(100)

    def kill_in_mid_job(what, done, total):
        if done == 10:
            cluster.processes["scheduler"].kill()

    with pytest.raises(lamella.BackendError, match=r"failed.*resume"):
        run(*job.arguments, scheduler=cluster.address, progress=kill_in_mid_job)
    assert run(*job.arguments).skipped >= 10
    job.check(100)


def test_a_cluster_without_workers_is_given_up(job, cluster, monkeypatch):
    monkeypatch.setattr("lamella.batch.cluster.PATIENCE_SECONDS", 0)
    np.save(job.inputs / "x.npy", np.ones((1, 4), np.float32))
    with pytest.raises(lamella.BackendError, match="dask worker"):
        run(*job.arguments, scheduler=cluster.address)


def test_a_port_where_no_scheduler_listens(job, monkeypatch):
    monkeypatch.setattr("lamella.batch.cluster.CONNECT_SECONDS", 0.5)
    job.fill(1)
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        with pytest.raises(lamella.BackendError, match="cannot reach a Dask scheduler"):
            run(*job.arguments, scheduler=f"127.0.0.1:{held.getsockname()[1]}")
