"""A Dask scheduler, workers and client that accept only each other, by mutual TLS, and serve no HTTP.

python -m pdl1lib.cluster scheduler [--host HOST] [--port PORT]
python -m pdl1lib.cluster worker tls://HOST:PORT
"""

import asyncio
import os
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import typer

from pdl1lib.errors import InputError

try:
    import dask
    from distributed import Client, Scheduler, Security, Worker
    from distributed.comm import get_address_host
    from distributed.utils import get_ip
except ImportError:
    raise InputError("`scheduler` needs Dask: pip install distributed") from None

CONNECT_TIMEOUT_SECONDS = 20
WORKER_CONNECT_TIMEOUT_SECONDS = 300
CERTIFICATE_DAYS = 3650
NO_HTTP_ROUTES: dict[str, Any] = {"distributed.scheduler.http.routes": [], "distributed.worker.http.routes": []}
# Dask always opens an HTTP port. It is bound to loopback with no routes, and closed once the server has started.
HTTP_OPTIONS: dict[str, Any] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}

app = typer.Typer(help=__doc__.partition("\n")[0], add_completion=False, pretty_exceptions_enable=False)


def ensure_credentials() -> Path:
    """The PEM file with this user's private key and self-signed certificate, created on first use."""
    path = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "pdl1lib", "cluster.pem")
    if not path.exists():
        _create_credentials(path)
    status = path.stat()
    if os.name == "posix" and (status.st_mode & 0o077 or status.st_uid != os.getuid()):
        raise InputError(f"Other users can access the private key {path}. Delete it; a new one is then created.")
    return path


def load_security() -> Security:
    """Dask's own TLS configuration if it has one, and otherwise this user's credentials for every role."""
    if dask.config.get("distributed.comm.tls.ca-file"):
        return Security(require_encryption=True)
    path = str(ensure_credentials())
    certificates = {f"tls_{role}_cert": path for role in ("client", "scheduler", "worker")}
    return Security(require_encryption=True, tls_ca_file=path, **certificates)


def connect_client(address: str) -> Client:
    address = address if "://" in address else f"tls://{address}"
    if address.startswith("tls://"):
        security = load_security()
    elif dask.config.get("distributed.comm.require-encryption") is False:
        security = None
    else:
        raise InputError(
            f"`scheduler` is {address}, which has no authentication: any user who can reach it can run code as you. "
            "Start it with `python -m pdl1lib.cluster scheduler` and use its tls:// address (docs/clusters.md)."
        )
    try:
        return Client(address, security=security, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler at {address} accepts this user's credentials. Start one with "
            "`python -m pdl1lib.cluster scheduler`, or correct the address."
        ) from error


@app.command("scheduler")
def run_scheduler(host: str | None = None, port: int = 8786) -> None:
    """Run the scheduler. Without --host it listens on every interface."""
    _serve(lambda: Scheduler(protocol="tls", host=host, port=port, security=load_security(), **HTTP_OPTIONS))


@app.command("worker")
def run_worker(address: str) -> None:
    """Run a worker that takes one task at a time."""
    host = get_ip(get_address_host(address))  # listen only on the interface that reaches the scheduler
    options: dict[str, Any] = HTTP_OPTIONS | {"host": host, "death_timeout": WORKER_CONNECT_TIMEOUT_SECONDS}
    # Dask's automatic memory limit is memory * nthreads / cores, and a worker pauses at 80% of it.
    _serve(lambda: Worker(address, protocol="tls", security=load_security(), nthreads=1, memory_limit=0, **options))


def _serve(create_server: Callable[[], Any]) -> None:
    async def run_server() -> None:
        async with create_server() as server:
            server.http_server.stop()
            print(server.address, flush=True)
            await server.finished()

    try:
        with dask.config.set(NO_HTTP_ROUTES):
            asyncio.run(run_server())
    except InputError as error:
        raise SystemExit(f"Error: {error}") from None


def _create_credentials(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    command = ["openssl", "req", "-x509", "-newkey", "rsa:3072", "-nodes", "-subj", "/CN=pdl1lib"]
    command += ["-days", str(CERTIFICATE_DAYS), "-keyout", "-", "-out", "-"]
    try:
        pem = subprocess.run(command, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        raise InputError(f"Creating {path} needs the `openssl` command, which failed: {error}") from None
    with tempfile.NamedTemporaryFile(dir=path.parent) as temporary:  # mode 0600
        temporary.write(pem)
        temporary.flush()
        with suppress(FileExistsError):  # of processes that start together, the first to link wins
            path.hardlink_to(temporary.name)


if __name__ == "__main__":
    app()
