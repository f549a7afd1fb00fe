"""`bench --on`: emulated ARM cores, a real sshd on loopback, and a stand-in for adb."""

import getpass
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

import pytest

from exporter.models.layout import Band
from quant.formats import FORMATS, TILE_ROWS
from runtime_cpu import InputError
from targets.bench import remote
from targets.bench.sensors import sensor_figures
from targets.bench.transports import DeviceError, Transport, transport
from targets.bench.workload import Workload
from targets.gguf import file as gguf
from tests import tiny
from tests.programs import command, figures

TESTS = Path(__file__).parents[2]

BRIEF = ["--prompt", "16", "--generate", "8", "--repeats", "2"]


def bench(address, path):
    return remote.bench_on(transport(address), Path(path), [2], [Workload(16, 8, 0, 2)])[0]


@pytest.fixture(scope="module")
def every_format(tmp_path_factory):
    """A block and a band of the embedding in each format, and blocks of compact factors."""
    bands = [Band(TILE_ROWS, number_format) for number_format in FORMATS.values()]
    bands.append(Band(tiny.CONFIG.embedding_rows - TILE_ROWS * len(bands), FORMATS["trellis2"]))
    bundle = tiny.random_bundle(bands=tuple(bands))
    blocks = [tiny.random_bundle(name).decoder.blocks[0] for name in FORMATS]
    blocks += tiny.compact_bundle(*FORMATS).decoder.blocks
    decoder = replace(bundle.decoder, config=tiny.FLAT_CONFIG.with_blocks(len(blocks)), blocks=blocks)
    path = tmp_path_factory.mktemp("formats") / "model.gguf"
    gguf.write(replace(bundle, decoder=decoder), path)
    return path


@pytest.mark.parametrize(("cpu", "kernels"), [("cortex-a53", "neon"), ("cortex-a76", "dotprod"), ("max", "i8mm")])
def test_arm_cores_choose_their_kernels_and_give_identical_logits(every_format, cpu, kernels):
    tiny.program("qemu-aarch64")
    found = figures("svdllm", "bench", every_format, "--on", f"qemu:{cpu}")
    assert (found["engine"], found["logit_error"], found["verified"]) == (f"C library ({kernels})", 0, True)
    assert found["decode_tokens_per_second"] is None
    assert not [key for key in found if "seconds" in key]


def test_estimates_are_labelled_and_pass_no_gate(gguf_path):
    lines = command("svdllm", "bench", gguf_path, "--on", "estimate").stdout.splitlines()
    assert [line for line in lines if "tokens/s" in line] == [line for line in lines if "not measured" in line] != []
    assert command("svdllm", "bench", gguf_path, "--on", "estimate", "--min-decode", "1").returncode == 2


@pytest.fixture
def sshd(tmp_path, monkeypatch):
    """The address of a folder with an awkward name, and the folder."""
    for key in ("host", "user"):
        subprocess.run([tiny.program("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / key], check=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with suppress(PermissionError):
        Path("/run/sshd").mkdir(exist_ok=True)  # which it needs when run by root
    settings = [f"HostKey={tmp_path}/host", f"AuthorizedKeysFile={tmp_path}/user.pub", "StrictModes=no", "PidFile=none"]
    options = [f"-o{setting}" for setting in (*settings, f"ListenAddress=127.0.0.1:{port}", "UsePAM=yes")]
    server = subprocess.Popen([tiny.program("sshd"), "-D", "-f", os.devnull, *options])
    (tmp_path / "known").write_text(f"[127.0.0.1]:{port} {(tmp_path / 'host.pub').read_text()}")
    monkeypatch.setenv("SVDLLM_SSH", f"ssh -F {os.devnull} -i {tmp_path}/user -oUserKnownHostsFile={tmp_path}/known")
    while server.poll() is None:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                break
        time.sleep(0.05)
    (folder := tmp_path / 'it\'s a "folder" $(touch x)').mkdir()
    yield f"ssh://{getpass.getuser()}@127.0.0.1:{port}{quote(str(folder))}", folder
    server.terminate()
    server.wait()


def test_both_targets_over_ssh(sshd, gguf_path, onnx_path, tmp_path):
    address, folder = sshd
    awkward = shutil.copy(gguf_path, tmp_path / "a 'model'; `x`.gguf")
    found = figures("svdllm", "bench", awkward, "--on", address, *BRIEF, "--min-decode", "1", "--max-ram", "50MB")
    assert (found["verified"], found["logit_error"], found["missed"]) == (True, 0, [])
    assert found["cpu_features"]
    found = bench(address, onnx_path)
    assert found["verified"]
    assert found["engine"].startswith("ONNX Runtime")
    assert not list(folder.iterdir())


def test_a_full_disk_and_wrong_logits_are_caught(sshd, gguf_path, monkeypatch):
    with monkeypatch.context() as full, pytest.raises(DeviceError, match="no space on"):
        full.setattr(remote, "_SPARE_BYTES", 10**18)
        bench(sshd[0], gguf_path)
    device = transport(sshd[0])
    send, other = device.send, TESTS / "stored/version1.gguf"
    monkeypatch.setattr(
        device, "send", lambda source, target: send(other if source == Path(gguf_path) else source, target)
    )
    assert not remote.bench_on(device, Path(gguf_path), [1], [Workload(8, 4, 0, 1)])[0]["verified"]


def test_a_device_that_is_wrong_only_at_depth_is_caught(tmp_path, monkeypatch):
    bundle = tiny.random_bundle()
    windowed = replace(tiny.FLAT_CONFIG, windows=(40, 40)).with_blocks(2)
    gguf.write(bundle, tmp_path / "model.gguf")
    gguf.write(replace(bundle, decoder=replace(bundle.decoder, config=windowed)), tmp_path / "windowed.gguf")
    device = Transport()
    send = device.send
    swapped = {tmp_path / "model.gguf": tmp_path / "windowed.gguf"}
    monkeypatch.setattr(device, "send", lambda source, target: send(swapped.get(source, source), target))
    workloads = [Workload(8, 4, 0, 1), Workload(8, 4, 100, 1), Workload(100, 4, 0, 1)]
    runs = remote.bench_on(device, tmp_path / "model.gguf", [1], workloads)
    assert [run["verified"] for run in runs] == [True, False, False]


def test_bad_and_unreachable_addresses(gguf_path):
    tiny.program("ssh")
    for address in ("ssh://-oProxyCommand=x", "ssh://", "ssh://a b", "ssh://host:port", "ftp://host"):
        with pytest.raises(InputError):
            transport(address)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        result = command("svdllm", "bench", gguf_path, *BRIEF, "--on", f"ssh://127.0.0.1:{closed.getsockname()[1]}")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "unreachable" in result.stderr


def test_adb(gguf_path, tmp_path, monkeypatch):
    (tmp_path / "adb").write_text(f"#!{sys.executable}\n" + (TESTS / "adb_stand_in.py").read_text())
    (tmp_path / "adb").chmod(0o700)
    (device := tmp_path / "device").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path), os.pathsep)
    monkeypatch.setenv("DEVICE_FOLDER", str(device))
    assert bench("adb://phone-1", gguf_path)["logit_error"] == 0
    with pytest.raises(DeviceError, match="phone-2 is unreachable"):
        bench("adb://phone-2", gguf_path)
    monkeypatch.setenv("DROP_AT", "./runner")
    with pytest.raises(DeviceError, match="link dropped, while running"):
        bench("adb://phone-1", gguf_path)
    assert not list(device.iterdir())


def test_each_gate_exits_1(gguf_path):
    result = command(
        "svdllm",
        "bench",
        gguf_path,
        *BRIEF,
        "--min-decode",
        "1e9",
        "--max-first-token",
        "1e-9",
        "--max-ram",
        "1MB",
        "--json",
    )
    found = json.loads(result.stdout)
    assert (result.returncode, len(found["missed"])) == (1, 3)
    assert found["unfactored_decode_tokens_per_second"] > 0


def test_throttling_is_told_from_the_sensors():
    cool = {"events": ["3"], "cooling": ["0"], "temperature": ["41000", "52000"], "Features": ["fp", "asimddp"]}
    assert sensor_figures(cool, cool) == {"cpu_features": ["asimddp"], "throttled": False, "celsius": 52}
    assert sensor_figures(cool, cool | {"events": ["4"]})["throttled"]
    assert sensor_figures(cool, cool | {"cooling": ["2"]})["throttled"]
    assert sensor_figures({}, {})["throttled"] is None
