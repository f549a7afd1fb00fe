"""The files from which GenAI and tokenizer libraries read the tokenizer and the chat template.

GenAI has a tokenizer of its own, which follows only some of what tokenizer.json says. So the rules are restated in the
forms that it follows, with the same meaning for every other reader, and then GenAI is tried on the result.
"""

import json
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory

from runtime_cpu.io.bundle import Bundle
from runtime_cpu.io.onnx_folder import TEMPLATE_FILE, TOKENIZER_CONFIG_FILE, TOKENIZER_FILE
from runtime_cpu.processes import run_module
from targets.onnx.genai_probe import ChatArguments, Rendering, Request, Response
from targets.probes import CHATS, Chat, Differences, probe_texts
from targets.templates import lex, portable_template
from targets.tokenizer_steps import GPT2_PATTERN, Step, steps_of

GENAI_TOKENIZER_FILE = "tokenizer_module.json"
"""Settings that only GenAI reads, over those of tokenizer_config.json."""
_KEEP_TOOLS = "{# GenAI reshapes the tools for a template that does not mention tool.function #}"


def tokenizer_files(bundle: Bundle) -> dict[str, str]:
    """The text of each file, by its name."""
    vocabulary = bundle.vocabulary
    tokenizer_json, genai_class = _for_genai(vocabulary.tokenizer_json)
    tokenizer_config = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # a model's own class would replace the rules of tokenizer.json
        "add_bos_token": bool(vocabulary.prefix),
        "add_eos_token": False,
        "clean_up_tokenization_spaces": False,
        "model_max_length": bundle.decoder.config.max_positions,
        **vocabulary.special_tokens,
    }
    files = {TOKENIZER_CONFIG_FILE: json.dumps(tokenizer_config, indent=2), TOKENIZER_FILE: tokenizer_json}
    if genai_class:
        files[GENAI_TOKENIZER_FILE] = json.dumps({"tokenizer_class": genai_class})
    if template := portable_template(vocabulary):
        reads_tools = ("name", "tools") in lex(template)
        files[TEMPLATE_FILE] = _KEEP_TOOLS + template if reads_tools else template
    return files


@lru_cache(1)  # planning predicts the folder's size many times
def _for_genai(tokenizer_json: str) -> tuple[str, str | None]:
    """An equivalent tokenizer.json, and the class by which GenAI picks its algorithm, unless that is plain BPE."""
    spec = json.loads(tokenizer_json)
    if spec["model"]["type"] == "Unigram":
        return tokenizer_json, "T5Tokenizer"
    if any(step["type"] == "ByteLevel" for step in steps_of(spec["pre_tokenizer"])):
        changes = _explicit_splits(spec["pre_tokenizer"])
        genai_class = None
    else:
        changes = _explicit_metaspace(spec["decoder"])
        genai_class = "GemmaTokenizer"  # its only BPE that does not first split by Llama 3's pattern
    if changes:
        tokenizer_json = json.dumps(spec | changes, ensure_ascii=False, separators=(",", ":"))
    return tokenizer_json, genai_class


def _split(pattern: str) -> Step:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _explicit_splits(pre_tokenizer: Step) -> dict[str, Step]:
    """Of a sequence GenAI runs only the Split steps, or GPT-2's pattern if there is none."""
    steps = steps_of(pre_tokenizer)
    if len(steps) == 1:
        return {}
    explicit = []
    for step in steps:
        if step["type"] == "Digits" and step["individual_digits"]:
            explicit.append(_split(r"\p{N}"))
        elif step["type"] == "ByteLevel" and step["use_regex"] and not step["add_prefix_space"]:
            explicit += [_split(GPT2_PATTERN), step | {"use_regex": False}]
        else:
            explicit.append(step)
    sequence: Step = {"type": "Sequence", "pretokenizers": explicit}
    return {} if sequence == pre_tokenizer else {"pre_tokenizer": sequence}


def _explicit_metaspace(decoder: Step | None) -> dict[str, Step]:
    """GenAI learns that ▁ is a space, and that one starts a text, only from the steps of a sequence of decoders."""
    steps = steps_of(decoder)
    if not any(step["type"] == "Metaspace" for step in steps):
        return {}
    explicit = [
        step | {"add_prefix_space": step["prepend_scheme"] != "never"} if step["type"] == "Metaspace" else step
        for step in steps
    ]
    return {"decoder": {"type": "Sequence", "decoders": explicit}}


def text_differences(bundle: Bundle, path: Path) -> list[str]:
    """The ways in which GenAI, given the folder at `path`, tokenizes or renders otherwise than the original."""
    vocabulary = bundle.vocabulary
    rendered = [(chat, prompt) for chat in CHATS if (prompt := chat.render(vocabulary))]
    texts = probe_texts(vocabulary.tokenizer, bundle.decoder.config.vocab)
    texts["chat prompts"] = [prompt for _, prompt in rendered]
    request = Request(
        texts=[text for of_kind in texts.values() for text in of_kind],
        chats=[_chat_arguments(chat) for chat, _ in rendered],
    )
    response = _ask_genai(path, request)

    differences = Differences("GenAI", vocabulary.tokenizer)
    if response["error"] is not None:
        differences.add(f"cannot use this tokenizer: {_first_line(response['error'])}")
        return differences.sentences
    for kind, of_kind in texts.items():
        differences.compare_ids(kind, [(text, response["ids"][text]) for text in of_kind])
    _compare_prompts(differences, rendered, response["chats"])
    return differences.sentences


def _chat_arguments(chat: Chat) -> ChatArguments:
    tools = json.dumps(chat.tools) if chat.tools else ""
    return ChatArguments(messages=json.dumps(chat.messages), tools=tools, add_generation_prompt=chat.reply)


def _ask_genai(folder: Path, request: Request) -> Response:
    with TemporaryDirectory() as scratch:
        request_path = Path(scratch, "request.json")
        request_path.write_text(json.dumps(request), encoding="utf-8")
        try:
            return json.loads(run_module("targets.onnx.genai_probe", str(folder), str(request_path)))
        except ChildProcessError as error:
            return Response(error=str(error), ids={}, chats=[])


def _compare_prompts(differences: Differences, rendered: list[tuple[Chat, str]], results: list[Rendering]) -> None:
    """Note the first chat that differs: the later ones mostly repeat its cause."""
    for (chat, expected), result in zip(rendered, results, strict=True):
        if "error" in result:
            differences.add(f"cannot render {chat.kind} with this template: {_first_line(result['error'])}")
            return
        if result["prompt"] != expected:
            differences.add_prompt(chat, result["prompt"], expected)
            return


def _first_line(message: str) -> str:
    return message.partition("\n")[0].rstrip(":")
