"""Ways to reach a device: the ordinary ssh and adb clients, and QEMU."""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import IO
from urllib.parse import unquote, urlsplit

from runtime_cpu.errors import InputError, require

_SSH_OPTIONS = ("BatchMode=yes", "ConnectTimeout=15", "ServerAliveInterval=5", "ServerAliveCountMax=4")
_SSH_FAILED = 255
_SSH_HOST = re.compile(r"(\w[\w.-]*@)?[\w:][\w.:%-]*")
_ADB_LOST = re.compile("device.* (not found|offline|unauthorized)|no devices|closed")
_ARM_CORE = "processor: {}\nFeatures: fp asimd\nCPU implementer: 0x41\nCPU architecture: 8\nCPU variant: 0x0\n"
_ARM_CORE += "CPU part: 0xd03\nCPU revision: 4\n\n"
_CROSS_LIBRARIES = "/usr/aarch64-linux-gnu"


class DeviceError(OSError):
    """The device is out of reach or could not do the work."""


class Transport:
    """This machine, through its shell. The others change how a script gets to a shell, and how files travel."""

    name = "this machine"
    folder = '"${TMPDIR:-/var/tmp}"'
    """Where work folders go, as the shell reads it."""
    launcher: tuple[str, ...] = ()
    """What runs a program of the device's architecture."""
    is_android = False
    is_emulated = False

    def _shell(self, script: str) -> list[str]:
        return ["sh", "-c", script]

    def _lost(self, _status: int, _message: str) -> bool:
        return False

    def _call(self, command: list[str], doing: str, source: IO[bytes] | int = subprocess.DEVNULL) -> bytes:
        result = subprocess.run(command, stdin=source, capture_output=True)
        if result.returncode:
            message = (result.stderr or result.stdout).decode(errors="replace")[-400:]
            message = str(InputError(message)) or f"status {result.returncode}"
            if self._lost(result.returncode, message):
                raise DeviceError(f"{self.name} is unreachable, or the link dropped, while {doing}: {message}")
            raise DeviceError(f"{doing} failed on {self.name}: {message}")
        return result.stdout

    def run(self, script: str, doing: str) -> str:
        return self._call(self._shell(script), doing).decode(errors="replace")

    def last_line(self, script: str, doing: str) -> str:
        """A login script may print before ours does."""
        return self.run(script, doing).strip().rpartition("\n")[2]

    def architecture(self) -> str:
        system, _, machine = self.last_line("uname -sm", "connecting").partition(" ")
        require(system == "Linux", f"{self.name} runs {system}, and only Linux and Android devices can be timed")
        return machine

    def send(self, source: Path, target: str) -> None:
        with source.open("rb") as file:
            self._call(self._shell(f"cat > {shlex.quote(target)}"), f"copying {source.name}", file)

    def receive(self, source: str, target: Path) -> None:
        target.write_bytes(self._call(self._shell(f"cat {shlex.quote(source)}"), "fetching the results"))


def _program(name: str, package: str) -> str:
    require(shutil.which(name), f"{name} is not installed; it comes with {package}")
    return name


class Ssh(Transport):
    def __init__(self, address: str) -> None:
        try:
            parts = urlsplit(address)
            port = ["-p", str(parts.port)] if parts.port else []
        except ValueError as error:
            raise InputError(f"{address} is no ssh address: {error}") from error
        host = re.sub(r":\d*$|[][]", "", parts.netloc)
        require(_SSH_HOST.fullmatch(host), f"{address} is not ssh://[USER@]HOST[:PORT][/FOLDER]")
        program, *user_options = shlex.split(os.environ.get("SVDLLM_SSH") or "ssh")
        options = [word for option in _SSH_OPTIONS for word in ("-o", option)]
        self.name = host
        self._command = [_program(program, "OpenSSH"), *user_options, *options, *port, "-T", "--", host]
        if parts.path.strip("/"):
            self.folder = shlex.quote(unquote(parts.path))

    def _shell(self, script: str) -> list[str]:
        return [*self._command, shlex.join(super()._shell(script))]

    def _lost(self, status: int, _message: str) -> bool:
        return status == _SSH_FAILED


class Adb(Transport):
    folder = "/data/local/tmp"
    is_android = True

    def __init__(self, serial: str) -> None:
        self.name = serial or "the Android device"
        self._command = [_program("adb", "Android's platform tools")]
        if serial:
            self._command += ["-s", serial]

    def _shell(self, script: str) -> list[str]:
        return [*self._command, "shell", "-n", "-T", script]

    def _lost(self, status: int, message: str) -> bool:
        return status == _SSH_FAILED or bool(_ADB_LOST.search(message))

    def send(self, source: Path, target: str) -> None:
        self._call([*self._command, "push", str(source.resolve()), target], f"copying {source.name}")

    def receive(self, source: str, target: Path) -> None:
        self._call([*self._command, "pull", source, str(target)], "fetching the results")


class Emulator(Transport):
    is_emulated = True

    def __init__(self, cpu: str) -> None:
        self.name = f"qemu:{cpu}"
        program = _program("qemu-aarch64", "the qemu-user package")
        known = subprocess.run([program, "-cpu", "help"], capture_output=True, text=True).stdout.split()
        require(cpu in known, f"QEMU has no processor {cpu!r}; try cortex-a53, cortex-a76 or max")
        # QEMU looks for files here first. ONNX Runtime crashes on an x86 machine's own /proc/cpuinfo.
        self._root = tempfile.TemporaryDirectory()
        root = Path(self._root.name)
        (root / "lib").symlink_to(Path(os.environ.get("QEMU_LD_PREFIX", _CROSS_LIBRARIES), "lib").absolute())
        (root / "proc").mkdir()
        (root / "proc/cpuinfo").write_text("".join(map(_ARM_CORE.format, range(os.cpu_count() or 1))))
        self.launcher = program, "-cpu", cpu, "-L", str(root)

    def architecture(self) -> str:
        return "aarch64"


def transport(address: str) -> Transport:
    if address.startswith("ssh://"):
        return Ssh(address)
    if address.startswith("adb://"):
        return Adb(address.removeprefix("adb://"))
    if address.startswith("qemu:"):
        return Emulator(address.removeprefix("qemu:"))
    raise InputError(f"--on takes local, ssh://HOST, adb://SERIAL, qemu:CPU or estimate, not {address}")
