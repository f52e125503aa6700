"""Executing one notebook in a kernel process of this Python environment."""

import logging
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import papermill
from jupyter_client.kernelspec import NATIVE_KERNEL_NAME, KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError

from pdl1lib import errors, files
from pdl1lib.run.notebook import BATCH_VARIABLE

MAX_TEMPORARY_ROOT_BYTES = 60  # a Unix socket's whole path is limited to 104 bytes


def execute_notebook(
    notebook: Path, executed: Path, parameters: Mapping[str, Any], has_finished: Callable[[], bool]
) -> str | None:
    """Write the executed copy to `executed`, or after a failure beside it, and return the cause of a failure.

    `has_finished` tells whether a notebook that raised no error has saved its outputs.
    """
    logging.getLogger("papermill").setLevel(logging.CRITICAL)
    failed_copy = executed.with_suffix(".failed.ipynb")
    is_root_too_long = os.name == "posix" and len(os.fsencode(tempfile.gettempdir())) > MAX_TEMPORARY_ROOT_BYTES
    failure = None
    with tempfile.TemporaryDirectory(dir="/tmp" if is_root_too_long else None) as directory:
        working_copy = Path(directory, notebook.name)
        files.write_json(working_copy, _reset_parameters_cell(files.read_json(notebook)))
        try:
            with _manage_kernel(Path(directory)) as manager_class:
                papermill.execute_notebook(
                    working_copy,
                    working_copy,
                    dict(parameters),
                    kernel_name=NATIVE_KERNEL_NAME,
                    kernel_manager_class=manager_class,
                    progress_bar=False,
                    request_save_on_cell_execute=False,
                    stderr_file=sys.stderr,
                    start_timeout=300,
                    extra_arguments=["--log-level=CRITICAL"],
                )
            if not has_finished():
                failure = "It ended without calling `run.finish()`, so no output was saved. Restore its last cell."
        except papermill.PapermillExecutionError as error:
            failure = _describe_failure(error.ename, error.evalue, failed_copy)
        except DeadKernelError:
            return (
                "Its Python process was killed, most often for lack of memory. Give the job more memory or "
                "lower the batch size, then run the same command: finished work is kept."
            )
        files.write_json(failed_copy if failure else executed, _remove_exit_outputs(files.read_json(working_copy)))
    if not failure:
        failed_copy.unlink(missing_ok=True)
    return failure


def _reset_parameters_cell(content: dict[str, Any]) -> dict[str, Any]:
    """Values saved in JupyterLab must have no effect on `pdl1 run`."""
    for cell in content["cells"]:
        if "parameters" in cell["metadata"].get("tags", []):
            cell["source"] = "params_file = None"
    return content


def _remove_exit_outputs(content: dict[str, Any]) -> dict[str, Any]:
    """The SystemExit of `run.skip` would be displayed as an error."""
    for cell in content["cells"]:
        if "outputs" in cell:
            cell["outputs"] = [output for output in cell["outputs"] if output.get("ename") != "SystemExit"]
    return content


@contextmanager
def _manage_kernel(socket_directory: Path) -> Iterator[type[AsyncKernelManager]]:
    """Yield a kernel manager class. SIGINT kills its kernel, and raises KeyboardInterrupt when the block ends.

    Raised inside the client's event loop, KeyboardInterrupt would leave tasks that log ZeroMQ tracebacks.
    """
    managers: list[Any] = []
    interrupted = threading.Event()

    def kill_kernel(*_: object) -> None:
        interrupted.set()
        for manager in managers:
            if manager.has_kernel:
                manager.provisioner.process.kill()

    class Manager(AsyncKernelManager):
        def __init__(self, **options: Any) -> None:
            if os.name == "posix":  # parallel kernels would otherwise race for TCP ports
                options |= {"transport": "ipc", "ip": str(socket_directory / "kernel")}
            # With no kernel directories, the native kernel is `sys.executable`, whatever JUPYTER_PATH holds.
            super().__init__(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]), **options)
            managers.append(self)

        async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
            await super().start_kernel(**options, env=os.environ | {BATCH_VARIABLE: "1"})
            if interrupted.is_set():
                kill_kernel()

    # Not on a Dask worker's thread, nor in a background job, which ignores SIGINT.
    handles_signal = (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )
    if handles_signal:
        signal.signal(signal.SIGINT, kill_kernel)
    try:
        yield Manager
    finally:
        if handles_signal:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if interrupted.is_set():
            raise KeyboardInterrupt from None


def _describe_failure(error_name: str, message: str, executed: Path) -> str:
    if hasattr(errors, error_name):
        return message
    if errors.NO_SPACE in message:
        return errors.DISK_FULL
    if "MemoryError" in error_name or "allocate memory" in message:
        return f"Out of memory ({message.partition(chr(10))[0]}). Free some, or lower the batch size."
    return f"{error_name}: {message}\nThe traceback is in {executed}."
