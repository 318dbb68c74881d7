"""Start and end one sandbox: `inside.py` under bubblewrap, with a view of Python and little else."""

import contextlib
import errno
import json
import os
import platform
import select
import shutil
import site
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from oneloop.runtime.errors import UserError
from oneloop.tasks.code import inside

PATIENCE = 120  # seconds for a sandbox to start or end, however busy the machine is
PYTHON = Path(getattr(sys, "_base_executable", sys.executable)).resolve()
PYTHON_FLAGS = ("-S", "-s", "-P", "-B", "-u")  # the standard library alone, and unbuffered output
PYTHON_LIBRARIES = [str(PYTHON.parents[1] / name) for name in ("lib", "lib64")]
SYSTEM_LIBRARIES = ["/lib", "/lib64", "/usr/lib", "/usr/lib64", "/etc/ld.so.cache"]

# By processor: its audit number, then shmget, semget, msgget, memfd_create, add_key, request_key and keyctl.
# The first four hold memory that no limit counts, and the others reach the user's keyring.
FORBIDDEN_CALLS = {
    "x86_64": (0xC000003E, (29, 64, 68, 319, 248, 249, 250)),
    "aarch64": (0xC00000B7, (194, 190, 186, 279, 217, 218, 219)),
}
FORBIDDEN_EVERYWHERE = (425, 447)  # io_uring_setup and memfd_secret


class SandboxError(UserError):
    """The sandbox itself failed, so that nothing is known about the program."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"task.sandbox: the sandbox failed: {cause}")
        self.cause = cause


class Cell:
    """A running sandbox. `output` is the descriptor that it prints to."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdin and process.stdout
        self._input, self.output = process.stdin, process.stdout.fileno()

    def tell(self, message: Any) -> None:
        data = json.dumps(message).encode() + b"\n"
        with contextlib.suppress(BrokenPipeError):  # the next read finds out why
            while data:
                data = data[self._input.write(data) :]

    def await_ready(self) -> None:
        """No generated code has run before this returns, so any failure is the sandbox's own."""
        text = b""
        while not text.endswith(inside.READY):
            if not readable([self.output], PATIENCE):
                raise SandboxError(f"it did not start within {PATIENCE} seconds.")
            if not (more := os.read(self.output, 4096)):
                raise SandboxError((text.decode(errors="replace").strip() or "it ended at once.").splitlines()[-1])
            text += more


def readable(descriptors: list[int], seconds: float) -> list[int]:
    watch = select.poll()  # `select` fails on the high descriptors that a trainer has
    for descriptor in descriptors:
        watch.register(descriptor, select.POLLIN)
    return [descriptor for descriptor, _ in watch.poll(max(0, seconds) * 1000)]


@contextlib.contextmanager
def open_cell(job: dict[str, Any]) -> Iterator[Cell]:
    """Every process of the sandbox is gone when this ends. `job` is as `inside.py` reads it."""
    with contextlib.ExitStack() as stack:
        descriptors = [job["read"], job["write"]]
        try:
            if job["isolated"]:
                rules = stack.enter_context(tempfile.TemporaryFile(buffering=0))
                rules.write(_system_call_filter())
                rules.seek(0)
                descriptors.append(rules.fileno())
                wrapper = _bubblewrap(job["scratch_bytes"], rules.fileno(), job.get("folders", ()))
                command = [*wrapper, str(PYTHON), *PYTHON_FLAGS, "/inside.py"]
                folder, home = "/", "/tmp"
            else:
                command = [str(PYTHON), *PYTHON_FLAGS, inside.__file__]
                folder = home = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            process = subprocess.Popen(
                command,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=descriptors,
                cwd=folder,
                env={"HOME": home, "TMPDIR": home, "PYTHONHASHSEED": "0", "LC_ALL": "C.UTF-8"},
                start_new_session=True,
            )
        except OSError as error:
            raise SandboxError(f"{error}.") from None
        cell = Cell(process)
        try:
            cell.tell(job)
            yield cell
        finally:
            status = _end(process)
        if status:
            raise SandboxError(f"it was ended from outside, with status {status}. The machine may be out of memory.")


def _end(process: subprocess.Popen[bytes]) -> int:
    assert process.stdin
    with process:
        process.stdin.close()
        try:
            return process.wait(PATIENCE)
        except subprocess.TimeoutExpired:
            process.kill()
            return process.wait()


def _bubblewrap(scratch_bytes: int, rules: int, folders: Sequence[str]) -> list[str]:
    if not (program := shutil.which("bwrap")):
        raise SandboxError("`bwrap` is not on the PATH.")
    command = [program, "--die-with-parent", "--as-pid-1", "--seccomp", str(rules)]
    command += [f"--unshare-{space}" for space in ("pid", "net", "ipc", "uts")]
    if os.getuid() == 0:  # inside.py becomes another user
        command += ["--cap-drop", "ALL", "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
    # First, since Python itself may lie under /tmp.
    command += ["--perms", "1777", "--size", str(scratch_bytes), "--tmpfs", "/tmp", "--chdir", "/tmp"]
    for path in dict.fromkeys([*SYSTEM_LIBRARIES, *PYTHON_LIBRARIES, str(PYTHON), *folders]):
        for parent in reversed(Path(path).parents[:-1]):
            command += ["--dir", str(parent)]  # open to all, which a folder made for a mount is not
        command += ["--ro-bind-try", path, path]
    for packages in site.getsitepackages([str(PYTHON.parents[1])]):  # a package may ship the tests
        if Path(packages).is_dir() and packages not in folders:
            command += ["--tmpfs", packages, "--remount-ro", packages]
    command += ["--dir", "/dev", "--dev-bind", "/dev/null", "/dev/null", "--dev-bind", "/dev/urandom", "/dev/urandom"]
    command += ["--ro-bind", inside.__file__, "/inside.py", "--remount-ro", "/"]
    return [*command, "--setenv", "LD_LIBRARY_PATH", ":".join(PYTHON_LIBRARIES), "--"]


def _system_call_filter() -> bytes:
    """A seccomp program in classic BPF. It also refuses the calls of any other ABI, whose numbers differ."""
    if platform.machine() not in FORBIDDEN_CALLS:
        raise SandboxError(f"it runs on {' and '.join(FORBIDDEN_CALLS)}, not {platform.machine()}.")
    processor, calls = FORBIDDEN_CALLS[platform.machine()]
    load, if_equal, if_at_least, answer = 0x20, 0x15, 0x35, 0x06
    allow, refuse = (answer, 0, 0, 0x7FFF0000), (answer, 0, 0, 0x00050000 | errno.EPERM)
    program = [(load, 0, 0, 4), (if_equal, 1, 0, processor), refuse]
    program += [(load, 0, 0, 0), (if_at_least, 0, 1, 0x40000000), refuse]
    for call in (*calls, *FORBIDDEN_EVERYWHERE):
        program += [(if_equal, 0, 1, call), refuse]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in [*program, allow])
