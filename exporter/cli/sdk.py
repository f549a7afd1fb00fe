"""svdllm sdk"""

import os
from pathlib import Path
from typing import Annotated

from typer import Option

from exporter.cli.shared import Json, Overwrite, show
from runtime_cpu.errors import require
from runtime_cpu.io.files import put_in_place, scratch_beside


def command(
    platform: Annotated[str, Option(help="linux-arm64, linux-x86_64, android-arm64, ios-arm64 or macos-arm64.")],
    output: Annotated[Path, Option("--output", "-o", help="The folder to write.", show_default=False)],
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Write the C library that an app links: object code, svdllm.h, the shim's source and a CMake file."""
    from targets.sdk import folder
    from targets.sdk.platforms import PLATFORMS

    require(platform in PLATFORMS, f"--platform must be one of {', '.join(PLATFORMS)}, not {platform}")
    chosen, path = PLATFORMS[platform], output.resolve()
    if os.path.lexists(path):
        require(folder.holds_only_an_sdk(path), f"{output} exists and is not an earlier SDK; choose another -o")
        require(overwrite or not any(path.iterdir()), f"{output} exists; choose another -o, or pass --overwrite")
    with scratch_beside(path) as draft:
        library = str(output / folder.LIBRARY) if folder.write(chosen, draft) else None
        put_in_place(draft, path)
    advice = "build it with CMake" + ", or install the sdk extra to have it linked here" * bool(chosen.linked_for)
    rows = [("Wrote", output), ("Kernels", ", ".join(chosen.instruction_sets)), ("Library", library or advice)]
    show({"path": str(output), "kernels": chosen.instruction_sets, "library": library}, as_json, rows)
