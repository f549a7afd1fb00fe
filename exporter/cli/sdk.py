"""svdllm sdk"""

import os
from pathlib import Path
from typing import Annotated

from typer import Option

from exporter.cli.shared import Json, Overwrite, show
from runtime_cpu.errors import require
from runtime_cpu.io.files import put_in_place, scratch_beside, user_path


def command(
    platform: Annotated[str, Option(help="linux-arm64, linux-x86_64, android-arm64, ios-arm64 or macos-arm64.")],
    output: Annotated[Path, Option("--output", "-o", help="The folder to write.", show_default=False)],
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Write the C library that an app links: object code, svdllm.h, the shim's source and a CMake file."""
    from exporter.job.outputs import check_writable
    from targets.sdk import folder
    from targets.sdk.platforms import PLATFORMS

    require(platform in PLATFORMS, f"--platform must be one of {', '.join(PLATFORMS)}, not {platform}")
    chosen = PLATFORMS[platform]
    output = user_path(output)
    path = Path(os.path.realpath(output))

    def check_free() -> None:
        if os.path.lexists(path):
            foreign = f"{output} exists and is not an earlier SDK, or has been changed since; choose another -o"
            require(folder.holds_only_an_sdk(path), foreign)
            require(overwrite or not any(path.iterdir()), f"{output} exists; choose another -o, or pass --overwrite")

    check_free()
    check_writable(path)
    with scratch_beside(path) as draft:
        linked = folder.write(chosen, draft)
        check_free()  # compiling takes long enough for a file to appear
        put_in_place(draft, path)

    library = str(output / folder.LIBRARY) if linked else None
    advice = "build it with CMake"
    if chosen.linked_for:
        advice += ", or install the sdk extra to have it linked here"
    rows = [("Wrote", output), ("Kernels", ", ".join(chosen.instruction_sets)), ("Library", library or advice)]
    show({"path": str(output), "kernels": chosen.instruction_sets, "library": library}, as_json, rows)
