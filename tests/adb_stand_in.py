"""Stands in for the adb client, with this machine as the device. It takes only what `adb help` documents:

    -s SERIAL;  shell [-n] [-T] COMMAND...;  push LOCAL REMOTE;  pull REMOTE LOCAL

As adb does, it joins a command's words with spaces for the device's shell, and passes on the exit status.
"""

import os
import shutil
import subprocess
import sys

flag, serial, verb, *words = (word.replace("/data/local/tmp", os.environ["DEVICE_FOLDER"]) for word in sys.argv[1:])
if (flag, serial) != ("-s", "phone-1"):
    sys.exit(f"adb: device '{serial}' not found")
if verb == "shell":
    script = " ".join(word for word in words if word not in ("-n", "-T"))
    if os.environ.get("DROP_AT", "\0") in script:
        sys.exit(255)
    result = subprocess.run(["sh", "-c", script], stdout=subprocess.PIPE, text=True)
    print(result.stdout.replace(os.environ["DEVICE_FOLDER"], "/data/local/tmp"), end="")
    sys.exit(result.returncode)
assert verb in ("push", "pull")
shutil.copyfile(*words)
