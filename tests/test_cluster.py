"""The documented cluster commands, on loopback."""

import asyncio
import ssl
import subprocess
import sys

import psutil
import pytest

from pdl1lib.errors import InputError
from pdl1lib.parallel import map_parallel

distributed = pytest.importorskip("distributed")
cluster = pytest.importorskip("pdl1lib.cluster")


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """The scheduler's and one worker's process, by address."""
    processes = []

    def start_server(*arguments):
        command = [sys.executable, "-m", "pdl1lib.cluster", *arguments]
        processes.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        return processes[-1].stdout.readline().strip()

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        try:
            scheduler_address = start_server("scheduler", "--host", "127.0.0.1", "--port", "0")
            yield dict(zip([scheduler_address, start_server("worker", scheduler_address)], processes, strict=True))
        finally:
            for process in processes:
                process.kill()
                process.communicate()


def request_identity(address, ssl_context=None):
    async def send_request():
        async with distributed.rpc(address, connection_args={"ssl_context": ssl_context}, timeout=1) as server:
            return await server.identity()

    return asyncio.run(send_request())


def test_the_owner_runs_tasks_on_a_worker_with_no_memory_limit(servers):
    address = next(iter(servers))
    assert list(map_parallel(abs, [-1, -2], address)) == [1, 2]
    with cluster.connect_client(address.removeprefix("tls://")) as client:
        (worker,) = client.scheduler_info()["workers"].values()
    assert worker["nthreads"] == 1 and not worker["memory_limit"]


def test_each_server_listens_on_its_tls_port_alone(servers):
    for address, process in servers.items():
        sockets = [item.laddr for item in psutil.Process(process.pid).net_connections() if item.status == "LISTEN"]
        assert [f"tls://{socket.ip}:{socket.port}" for socket in sockets] == [address]


def test_a_client_without_the_credentials_is_rejected(servers, tmp_path, monkeypatch):
    owner_context = cluster.load_security().get_connection_args("client")["ssl_context"]
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    anonymous_context, other_user_context = (ssl.create_default_context() for _ in range(2))
    for context in (anonymous_context, other_user_context):
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE  # so that only the server can refuse
    other_user_context.load_cert_chain(cluster.ensure_credentials())
    for address in servers:
        assert request_identity(address, owner_context)["type"] in ("Scheduler", "Worker")
        for arguments in ([address.replace("tls", "tcp")], [address, anonymous_context], [address, other_user_context]):
            with pytest.raises(OSError):
                request_identity(*arguments)
    with pytest.raises(InputError, match="accepts this user's credentials"):
        list(map_parallel(abs, [-1], next(iter(servers))))


def test_an_unauthenticated_address_is_refused(servers):
    with pytest.raises(InputError, match="has no authentication"):
        list(map_parallel(abs, [-1], next(iter(servers)).replace("tls", "tcp")))


def test_only_the_owner_can_read_the_credentials(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    path = cluster.ensure_credentials()
    assert path.stat().st_mode & 0o777 == 0o600 and list(path.parent.iterdir()) == [path]
    path.chmod(0o640)
    with pytest.raises(InputError, match="Other users can access"):
        cluster.ensure_credentials()
