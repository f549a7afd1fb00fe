"""The C library and the examples that use it."""

import ctypes
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from gguf import GGUFReader

import runtime_cpu
from runtime_cpu.kernels.records import Status
from runtime_cpu.native.instruction_sets import host_architecture
from targets.gguf import file as gguf
from targets.sdk.folder import LIBRARY, build_inputs, cross_compile
from targets.sdk.platforms import LINUX, PLATFORMS
from tests import families, tiny
from tests.programs import command, figures
from tests.targets.test_integrity import NOT_FINITE, with_last_number

TESTS = Path(__file__).parents[2]
PROMPT = tiny.tokenizer().encode(tiny.text(2)).ids
EXAMPLES = TESTS.parent / "examples"


def output_of(*words, **options):
    return subprocess.run(list(map(str, words)), check=True, stdout=subprocess.PIPE, **options).stdout


@pytest.fixture(scope="module")
def sdk(tmp_path_factory):
    name = next(name for name, platform in PLATFORMS.items() if platform == LINUX[host_architecture()])
    return Path(figures("svdllm", "sdk", "--platform", name, "-o", tmp_path_factory.mktemp("sdk") / "my sdk")["path"])


@pytest.fixture(scope="module")
def call(sdk):
    library = ctypes.CDLL(str(sdk / LIBRARY))
    library.svdllm_logits.restype = ctypes.POINTER(ctypes.c_float)
    return lambda name, *arguments: getattr(library, f"svdllm_{name}")(*arguments)


def made(call, name, *arguments, kind=ctypes.c_void_p):
    result = kind()
    assert call(name, *arguments, ctypes.byref(result)) == Status.OK
    return result


def feed(call, context, ids):
    return call("feed", context, (ctypes.c_int32 * len(ids))(*ids), len(ids))


def greedy(path, ids, count):
    """The reply's bytes, which need not be whole characters."""
    model = runtime_cpu.load(path)
    return b"".join(model.vocabulary.pieces[token] for token in model.generate(ids, count, temperature=0))


@pytest.mark.parametrize("variant", ["gemma3", "opt", "phi4-mini"])
def test_logits_equal_pythons_from_inside_another_file(call, export, tmp_path, variant):
    path, ids = (
        Path(export(families.save(tmp_path / "model", variant), bits=4, max_kl=np.inf)["path"]),
        tiny.token_ids(70),
    )
    (tmp_path / "app.apk").write_bytes(bytes(5004) + path.read_bytes() + bytes(99))
    with (tmp_path / "app.apk").open("rb") as file:
        model = made(call, "open_fd", file.fileno(), ctypes.c_int64(5004), ctypes.c_int64(path.stat().st_size))
    context = made(call, "context_new", model, 2, 0)
    call("close", model)
    for start, stop in ((0, 20), (20, 21), (21, 70), (9, 12)):
        assert call("rewind", context, start) == feed(call, context, ids[start:stop]) == Status.OK
        assert np.array_equal(call("logits", context)[:345], runtime_cpu.load(path).logits(ids[:stop])[-1])
    call("context_free", context)


def test_errors_are_statuses(call, sdk, gguf_path, tmp_path):
    out = ctypes.byref(ctypes.c_void_p())
    (tmp_path / "text").write_text("GGUF" * 99)
    for path, status in ((tmp_path / "missing", Status.IO), (tmp_path, Status.IO), (tmp_path / "text", Status.DAMAGED)):
        assert call("open", bytes(path), out) == status
    model = made(call, "open", gguf_path.encode())
    assert call("context_new", model, 1, 129, out) == call("context_new", None, 1, 1, out) == Status.ARGUMENT
    context = made(call, "context_new", model, 0, 4)
    assert call("sample", context, None, out) == call("rewind", context, 1) == Status.ARGUMENT
    assert [feed(call, context, ids) for ids in ([], [345], [-1])] == [Status.ARGUMENT] * 3
    assert [feed(call, context, [7] * count) for count in (5, 3, 2, 1)] == [Status.CONTEXT_FULL, Status.OK] * 2
    assert [call("is_stop", model, token) for token in range(4)] == [0, 1, 1, 0]
    draws = []
    for seed in (1, 1, 2):
        call("reset", context)
        call("seed", context, ctypes.c_uint64(seed))
        feed(call, context, [7])
        draws.append([made(call, "sample", context, None, kind=ctypes.c_int32).value for _ in range(30)])
    assert draws[0] == draws[1] != draws[2]
    declared = re.findall(r"SVDLLM_(\w+) = (\d)", (sdk / "include/svdllm.h").read_text())
    assert {name: int(number) for name, number in declared} == Status.__members__


def test_verify_checks_every_byte_and_knows_older_files(call, gguf_path, tmp_path):
    assert call("verify", None) == Status.ARGUMENT
    assert call("verify", made(call, "open", bytes(TESTS / "stored/version2.gguf"))) == Status.VERSION
    content = Path(gguf_path).read_bytes()
    last_flipped = content[:-1] + bytes([content[-1] ^ 1])
    renamed_key = content.replace(b"svdllm.checksum", b"svdllm.checksun")
    for index, copy in enumerate([content, last_flipped, renamed_key, content + b"\0"]):
        (tmp_path / f"{index}.apk").write_bytes(bytes(5004) + copy + b"other assets")
        with (tmp_path / f"{index}.apk").open("rb") as file:
            model = made(call, "open_fd", file.fileno(), ctypes.c_int64(5004), ctypes.c_int64(len(copy)))
        assert call("verify", model) == (Status.OK if copy == content else Status.DAMAGED)
        call("close", model)


@pytest.mark.parametrize(("name", "infinity"), NOT_FINITE)
def test_opening_refuses_numbers_that_are_not_finite(call, tmp_path, name, infinity):
    path = with_last_number(tmp_path / "model.gguf", name, infinity)
    assert call("open", bytes(path), ctypes.byref(ctypes.c_void_p())) == Status.DAMAGED


def test_a_file_of_version_1_runs(call):
    context = made(call, "context_new", made(call, "open", bytes(TESTS / "stored/version1.gguf")), 1, 0)
    assert feed(call, context, [3, 4]) == Status.OK
    assert np.array_equal(
        call("logits", context)[:345], runtime_cpu.load(TESTS / "stored/version1.gguf").logits([3, 4])[-1]
    )


def test_the_library_is_small_and_needs_only_libc(sdk):
    needs = re.findall(
        r"Shared library: \[lib(\w+)", output_of(tiny.program("readelf"), "-d", sdk / LIBRARY, text=True)
    )
    assert set(needs) <= {"c", "pthread"}
    assert (sdk / LIBRARY).stat().st_size <= 2e6


@pytest.mark.parametrize(
    "bundle",
    [tiny.mixed_bundle, lambda: tiny.compact_bundle("trellis2", "int4", "trellis1.5")],
    ids=["mixed", "compact"],
)
def test_corrupted_files_are_refused_or_run_under_address_sanitizer(bundle, sdk, tmp_path):
    gguf.write(bundle(), model := tmp_path / "model.gguf")
    options = [
        "-g",
        "-O1",
        "-fsanitize=address,undefined",
        "-fno-sanitize-recover=all",
        "-Wl,--wrap=mmap,--wrap=munmap",
    ]
    output_of(tiny.program("cc"), *options, TESTS / "corrupt.c", *build_inputs(sdk), "-o", tmp_path / "corrupt")
    counts = output_of(tmp_path / "corrupt", model, GGUFReader(model).data_offset, tmp_path / "scratch", 2000)
    opened, refused = map(int, counts.split())
    assert opened > 100
    assert refused > 1200


def built(example, sdk, folder):
    output_of(tiny.program("cmake"), "-S", EXAMPLES / example, "-B", folder, f"-DSVDLLM_SDK={sdk}")
    output_of("cmake", "--build", folder)
    return folder


def test_c_example(sdk, gguf_path, tmp_path):
    assert output_of(built("c", sdk, tmp_path) / "generate", gguf_path, 20, *PROMPT) == greedy(gguf_path, PROMPT, 20)


def test_jni_example(sdk, gguf_path, tmp_path, monkeypatch):
    monkeypatch.setenv("JAVA_HOME", str(Path(tiny.program("javac")).resolve().parent.parent))
    output_of("javac", "-d", built("jni", sdk, tmp_path), *EXAMPLES.glob("jni/**/*.java"))
    reply = output_of("java", "-cp", tmp_path, f"-Djava.library.path={tmp_path}", "Generate", gguf_path, 20, *PROMPT)
    assert reply == greedy(gguf_path, PROMPT, 20)


def test_chat_example(sdk, gguf_path):
    if not (EXAMPLES / "chat/node_modules").is_dir() or not shutil.which("node"):
        pytest.skip("run npm install in examples/chat")
    ids = runtime_cpu.load(gguf_path).encode_chat([{"role": "user", "content": "the naïve 猫"}])
    reply = output_of("node", EXAMPLES / "chat/chat.js", sdk / LIBRARY, gguf_path, "the naïve 猫", 20, 0)
    assert reply.decode() == greedy(gguf_path, ids, 20).decode(errors="replace") + "\n" != "\n"


def test_android_objects_link_for_16_kb_pages(tmp_path):
    figures("svdllm", "sdk", "--platform", "android-arm64", "-o", tmp_path / "sdk")
    flag = re.search(r'"(-Wl,\S+)"', (tmp_path / "sdk/CMakeLists.txt").read_text())[1]
    cross_compile("aarch64-linux-musl", tmp_path / "lib.so", "-shared", "-fPIC", flag, *build_inputs(tmp_path / "sdk"))
    headers = output_of(tiny.program("readelf"), "-lWd", tmp_path / "lib.so", text=True)
    assert {int(line.split()[-1], 16) for line in headers.splitlines() if "LOAD" in line} == {16384}
    assert "TEXTREL" not in headers


def test_an_existing_folder_is_kept(sdk, tmp_path):
    (tmp_path / "notes.txt").touch()
    for folder, extra, message in ((sdk, [], "--overwrite"), (tmp_path, ["--overwrite"], "not an earlier SDK")):
        result = command("svdllm", "sdk", "--platform", "linux-arm64", "-o", folder, *extra)
        assert (result.returncode, message in result.stderr) == (2, True)
