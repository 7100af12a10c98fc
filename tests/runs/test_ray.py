"""Real local clusters. They bind to loopback, with the dashboard and usage statistics off."""

import ipaddress
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from unittest import mock

import psutil
import pytest

from boolang import BoolangWarning
from boolang.runs.cluster import LOCAL, LOOPBACK_ONLY, connected, divide

from .test_command import SOURCE, read, write_animals

OUR_MESSAGES = ("note:", "error:", "warning:", "  hint:")


@pytest.mark.parametrize(
    "nodes, workers, use_gpus, layout",
    [
        ([{"CPU": 8}], None, True, (1, 8, 0)),
        ([{"CPU": 8}], 3, True, (3, 2, 0)),
        ([{}, {"CPU": 8}, {"CPU": 6}], None, True, (2, 6, 0)),
        ([{"CPU": 4}, {"CPU": 8, "GPU": 4}], None, True, (4, 0, 1)),
        ([{"CPU": 8, "GPU": 4}], 2, True, (2, 0, 1)),
        ([{"CPU": 8, "GPU": 4}], None, False, (1, 8, 0)),
    ],
)
def test_dividing_a_cluster(nodes, workers, use_gpus, layout):
    assert divide(nodes, workers, use_gpus) == layout


def test_more_workers_than_fit():
    with pytest.warns(BoolangWarning, match="room for 2 of 3"):
        assert divide([{"CPU": 2}], 3, True) == (3, 1, 0)


@pytest.fixture
def with_ray(monkeypatch):
    with mock.patch.dict(os.environ, LOOPBACK_ONLY):
        pytest.importorskip("ray")
    # Ray lowers its workers' priority, and on a busy machine they then take minutes to start.
    monkeypatch.setenv("RAY_worker_niceness", "0")


@contextmanager
def started(*arguments, env=None):
    command = [sys.executable, "-m", "boolang", *map(str, arguments)]
    pipe = subprocess.PIPE
    with psutil.Popen(command, stdout=pipe, stderr=pipe, text=True, env=env) as process:
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def look_at(process, read_one):
    """Each descendant of the process, with what `read_one` finds in it."""
    found = {}
    for child in [process, *process.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            found[child] = read_one(child)
    return found


def test_two_workers_carry_on_a_local_job_and_one_is_killed(with_ray, cli, tiny, tmp_path):
    table = write_animals(tmp_path / "rows.csv", 1000)
    table.write_text(table.read_text().replace("snake 500", "x" * 300))
    out = tmp_path / "out.jsonl"
    source = r"A \(animal){~\[model other] with legs} is "
    flags = ["batch", "-e", source, table, "-o", out, "--model", tiny, "--max-tokens", 3]
    flags += ["--device", "cpu", "--seed", 1, "--with", f"other={os.path.relpath(tiny)}"]
    cli(*flags)
    expected, begun = read(out), out.read_bytes()[:5000]
    out.write_bytes(begun)

    with started(*flags, "--ray", "--workers", 2) as job:
        while out.stat().st_size <= len(begun):
            assert job.poll() is None, job.stderr.read()
            time.sleep(0.01)
        job.suspend()  # or it might finish before a worker is killed
        titles = look_at(job, lambda child: " ".join(child.cmdline()))
        workers = [child for child, title in titles.items() if "ray::ModelActor" in title]
        # The title of a worker that is in the middle of a chunk ends in the method's name.
        busy = [child for child in workers if ".write" in titles[child]]
        (busy or workers)[0].kill()
        assert out.read_bytes().count(b"\n") < 1000
        sockets = [
            each
            for found in look_at(job, psutil.Process.net_connections).values()
            for each in found
        ]
        job.resume()
        stdout, stderr = job.communicate()

    assert (job.returncode, stdout, len(workers)) == (1, "", 2), stderr
    assert read(out) == expected
    assert "1 of 1,000 rows failed; the first is row 500" in stderr
    assert stderr.count("ends in a space") == 1
    chatter = [line for line in stderr.splitlines() if not line.startswith(OUR_MESSAGES)]
    assert all(re.search("(?i)worker|actor", line) for line in chatter if line.strip()), chatter
    hosts = {end.ip.removeprefix("::ffff:") for s in sockets for end in (s.laddr, s.raddr) if end}
    assert hosts and all(ipaddress.ip_address(host).is_loopback for host in hosts), sockets
    assert not any("dashboard.py" in title for title in titles.values())


def test_a_tuning_keeps_its_workers_through_its_rounds(with_ray, cli, tiny, tmp_path):
    table = tmp_path / "rows.csv"
    table.write_text("q,gold\n" + "".join(f"q{n},{'ab'[n % 2]}\n" for n in range(12)))
    flags = ["tune", "-e", r"{\(q)~\:\(w)}:", table, "--model", tiny, "--device", "cpu", "--json"]
    flags += ["--choice", "a", "--choice", "b", "--try", "w=0,1,9"]
    with started(*flags, "--ray") as job:
        stdout, stderr = job.communicate()
    assert (job.returncode, stdout) == (0, cli(*flags).stdout), stderr


def test_a_running_cluster_lends_its_gpu_and_a_workers_refusal_comes_back(with_ray, tmp_path):
    """The GPU is only declared to Ray, so this checks the scheduling and not the arithmetic."""
    table, out = write_animals(tmp_path / "rows.csv", 3), tmp_path / "out.jsonl"
    flags = ["batch", "-e", SOURCE, table, "-o", out, "--model", tmp_path / "absent.gguf"]
    with connected(LOCAL, num_cpus=1, num_gpus=1) as ray:
        address = ray.get_runtime_context().gcs_address
        with started(*flags, "--ray", address, env=os.environ | LOOPBACK_ONLY) as job:
            free_gpus = set()
            while job.poll() is None:
                free_gpus.add(ray.available_resources().get("GPU", 0))
                time.sleep(0.1)
            stderr = job.stderr.read()
    assert (job.returncode, free_gpus, out.exists()) == (2, {0, 1}, False), stderr
    assert (
        stderr.startswith("error: ") and "Traceback" not in stderr and "cannot join" not in stderr
    )


def test_an_address_with_no_cluster_is_refused_at_once(with_ray, cli, tmp_path):
    table = write_animals(tmp_path / "rows.csv", 3)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        for address in f"127.0.0.1:{unused.getsockname()[1]}", "no-port":
            result = cli("batch", "-e", SOURCE, table, "--ray", address)
            assert result.exit_code == 2
            assert f"cannot join a Ray cluster at {address}" in result.stderr
