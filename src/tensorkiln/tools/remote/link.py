"""The pipe to a runner. Both ends come from one release, so the protocol is internal.

The runner starts by writing a greeting. A request is ten little-endian 64-bit words (the operation, a library, the size
of the payload, the nanoseconds for which to repeat a call, and six arguments) and then its payload. A reply is `=`, or
`!` for a failure, then two words (a value and the size of the payload) and its payload. Between replies the runner
writes a dot twice a second, so that a run may take any time and silence still means trouble.
"""

import os
import shlex
import struct
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from enum import IntEnum
from pathlib import Path
from typing import NoReturn

from tensorkiln.core.errors import RunError
from tensorkiln.support.processes import describe_exit, wait_for
from tensorkiln.support.system import system

PATIENCE_SECONDS = 60.0
_GRACE_SECONDS = 5.0
"""For a wrapper to tidy up after its runner."""
_GREETING = b"tensorkiln runner 1\n"
_REQUEST, _REPLY = struct.Struct("<10Q"), struct.Struct("<2Q")
_CHUNK_BYTES = 1 << 20
_LINES_QUOTED = 5

Operation = IntEnum("Operation", "DESCRIBE LOAD UNLOAD ALLOCATE RELEASE WRITE READ READ_TEXT CALL", start=0)


class LinkError(RunError):
    """The command or the runner failed, and not a model."""


class UnreachableError(LinkError):
    """The runner never started."""


class Link:
    """After any failure of the pipe it is closed for good."""

    def __init__(self, command: Sequence[str], file: str, runner: bytes, scratch: Path | None) -> None:
        self._name, self._has_started, self.is_open = shlex.join(command), False, True
        with ExitStack() as stack:
            path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tensorkiln-", dir=scratch)), file)
            path.write_bytes(runner)
            path.chmod(0o755)
            self._errors = stack.enter_context(tempfile.TemporaryFile())
            try:
                pipe = subprocess.PIPE
                process = system.start_group(
                    [*command, str(path)], bufsize=0, stdin=pipe, stdout=pipe, stderr=self._errors
                )
            except OSError as error:
                raise UnreachableError(f"cannot start the --via command {command[0]!r}: {error.strerror}") from error
            self._process = stack.enter_context(process)
            self._resources = stack.pop_all()
        assert process.stdin and process.stdout
        self._pipes, self._to, self._from = (
            (process.stdin, process.stdout),
            process.stdin.fileno(),
            process.stdout.fileno(),
        )
        with self._closing_on_failure():
            self._expect_greeting()

    def ask(
        self,
        operation: Operation,
        library: int = 0,
        *arguments: int,
        payload: bytes | memoryview = b"",
        repeat: int = 0,
    ) -> tuple[int, bytearray]:
        """The reply's value and payload."""
        if not self.is_open:
            raise LinkError(f"the --via command `{self._name}` has ended")
        with self._closing_on_failure():
            self._send(_REQUEST.pack(operation, library, len(payload), repeat, *arguments, *[0] * (6 - len(arguments))))
            self._send(payload)
            while (kind := bytes(self._receive(1))) == b".":
                pass
            if kind not in (b"=", b"!"):
                self._refuse_stray(kind)
            value, size = _REPLY.unpack(self._receive(_REPLY.size))
            content = self._receive(size)
        if kind == b"!":
            raise RunError(f"on the device: {content.decode(errors='replace')}")
        return value, content

    def close(self, grace: float = _GRACE_SECONDS) -> None:
        if not self.is_open:
            return
        self.is_open = False
        with self._resources:
            try:
                for pipe in self._pipes:
                    pipe.close()
                wait_for(self._process, grace)
            finally:
                if self._process.returncode is None:
                    system.kill_group(self._process.pid)

    @contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close(grace=min(1.0, PATIENCE_SECONDS))
            raise

    def _expect_greeting(self) -> None:
        heard = b""
        while heard != _GREETING:
            heard += self._receive(1)
            if heard == _GREETING[:-1] + b"\r":
                self._fail("changes line endings, as a terminal does; use `ssh -T` or `adb shell -T`")
            if not _GREETING.startswith(heard):
                self._refuse_stray(heard)
        self._has_started = True

    def _send(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[system.write_pipe(self._to, rest[:_CHUNK_BYTES], PATIENCE_SECONDS) :]
            except TimeoutError:
                self._report_silence()
            except BrokenPipeError:
                self._report_end()

    def _receive(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            try:
                chunk = system.read_pipe(self._from, min(size - len(data), _CHUNK_BYTES), PATIENCE_SECONDS)
            except TimeoutError:
                self._report_silence()
            if not chunk:
                self._report_end()
            data += chunk
        return data

    def _report_silence(self) -> NoReturn:
        failure = "has not responded for" if self._has_started else "did not start the runner within"
        self._fail(f"{failure} {PATIENCE_SECONDS:g} s")

    def _refuse_stray(self, start: bytes) -> NoReturn:
        with suppress(TimeoutError):
            start += system.read_pipe(self._from, 200, 0.2)
        text = start.partition(_GREETING)[0].decode(errors="replace").strip()
        self._fail(f"wrote {text!r} to stdout, which only the runner may use; send that to stderr")

    def _report_end(self) -> NoReturn:
        status = wait_for(self._process, _GRACE_SECONDS)
        end = "closed its stdin or stdout" if status is None else describe_exit(status)
        self._fail(f"{end} {'while the runner was in use' if self._has_started else 'before the runner started'}")

    def _fail(self, what: str) -> NoReturn:
        self._errors.seek(max(os.fstat(self._errors.fileno()).st_size - 2000, 0))
        tail = self._errors.read(2000).decode(errors="replace")
        lines = ["  " + "".join(filter(str.isprintable, line)) for line in tail.splitlines() if line.strip()]
        kind = LinkError if self._has_started else UnreachableError
        raise kind("\n".join([f"the --via command `{self._name}` {what}", *lines[-_LINES_QUOTED:]]))
