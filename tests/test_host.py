"""Cores and memory, on control groups that the tests write."""

import os

import pytest

import lamella
from lamella import host
from tests.support.serving import dense

V1 = "4:memory:/job\n3:cpu,cpuacct:/job\n0::/\n"


@pytest.fixture
def container(tmp_path, monkeypatch):
    def write(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(host, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(host, "_GROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(6)), raising=False)
    return write


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("", {}, 6),
        ("0::/\n", {"cpu.max": "max 100000\n"}, 6),
        ("0::/\n", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/\n", {"cpu.max": "10000 100000\n"}, 1),
        ("0::/\n", {"cpu.max": "6400000 100000\n"}, 6),
        ("0::/pod/job\n", {"pod/cpu.max": "200 100", "pod/job/cpu.max": "400 100"}, 2),
        (V1, {"cpu/job/cpu.cfs_quota_us": "400\n", "cpu/job/cpu.cfs_period_us": "100\n"}, 4),
        (V1, {"cpu/cpu.cfs_quota_us": "200\n", "cpu/cpu.cfs_period_us": "100\n"}, 2),
        (V1, {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100\n"}, 6),
        ("nonsense", {"cpu.max": "1 0"}, 6),
    ],
)
def test_the_default_threads_respect_affinity_and_quota(container, membership, files, cores):
    container(membership, files)
    assert lamella.compile(dense()[0], backends=["reference"]).threads == cores


@pytest.mark.parametrize(
    ("membership", "file"), [("0::/job", "job/memory.max"), (V1, "memory/memory.limit_in_bytes")]
)
def test_the_default_memory_limit_is_the_containers(container, membership, file):
    container(membership, {file: "100000\n"})
    with pytest.raises(lamella.ModelError, match="the limit is 100,000"):
        lamella.compile(dense(200)[0])
