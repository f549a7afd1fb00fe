"""The platforms for which `svdllm sdk` writes the C library."""

from dataclasses import dataclass

from runtime_cpu.native.instruction_sets import INSTRUCTION_SETS
from runtime_cpu.native.library import linux_triple


@dataclass(frozen=True)
class Platform:
    architecture: str
    apple: str | None = None
    """The system and its oldest version, where objects are Mach-O. ELF objects serve Linux and Android alike."""
    linked_for: str | None = None
    """Zig's name for it, where we can link a library with no system SDK."""

    @property
    def triple(self) -> str:
        """LLVM's name for it."""
        return f"arm64-apple-{self.apple}" if self.apple else linux_triple(self.architecture)

    @property
    def instruction_sets(self) -> list[str]:
        return [name for name, entry in INSTRUCTION_SETS.items() if entry.architecture == self.architecture]


PLATFORMS = {
    "linux-arm64": Platform("aarch64", linked_for="aarch64-linux-gnu.2.28"),
    "linux-x86_64": Platform("x86_64", linked_for="x86_64-linux-gnu.2.28"),
    "android-arm64": Platform("aarch64"),
    "ios-arm64": Platform("aarch64", "ios15.0"),
    "macos-arm64": Platform("aarch64", "macosx12.0"),
}
LINUX = {platform.architecture: platform for platform in PLATFORMS.values() if platform.linked_for}
"""By architecture."""
