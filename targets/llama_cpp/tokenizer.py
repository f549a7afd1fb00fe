"""A Hugging Face tokenizer and chat template as llama.cpp's metadata, and what llama.cpp then does differently."""

import re
from datetime import date
from itertools import pairwise
from pathlib import Path

from runtime_cpu.io.bundle import Bundle
from runtime_cpu.text.vocabulary import Vocabulary
from targets.llama_cpp.emulator import END_TOKENS, PHI3_UNSTRIPPED, Emulator
from targets.llama_cpp.vocabulary import SentencePiece, convert_vocabulary
from targets.probes import CHATS, Differences, probe_texts
from targets.templates import lex, portable_template

type MetadataValue = bool | int | str | list[int] | list[float] | list[str]

_VARIABLE_OF_ROLE = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_PHI3_NAME = re.compile("(phi)-?(3)", re.IGNORECASE)
_MODERN_BERT_NAME = re.compile("(modern)-(bert)", re.IGNORECASE)

# What llama.cpp's Jinja engine has.
_STATEMENTS = "break call continue elif else filter for generation if macro set".split()
_FILTERS = (
    "abs capitalize default dictsort first float format indent int items join last length list lower map max min "
    "reject rejectattr replace reverse safe select selectattr slice sort string title tojson trim upper"
).split()


def tokenizer_metadata(vocabulary: Vocabulary, size: int) -> dict[str, MetadataValue]:
    converted = convert_vocabulary(vocabulary.tokenizer_json, size)
    model = converted.model
    values: dict[str, MetadataValue]
    if isinstance(model, SentencePiece):
        values = {"model": "llama", "pre": "default", "scores": model.scores, "add_space_prefix": model.space_prefix}
    else:
        values = {"model": "gpt2", "pre": model.splitter.name, "merges": [" ".join(pair) for pair in model.merges]}
    values["tokens"] = converted.tokens
    values["token_type"] = [int(token_type) for token_type in converted.types]
    values["add_bos_token"] = bool(vocabulary.prefix)
    values["add_eos_token"] = False
    role_ids = _role_ids(vocabulary, size)
    values |= {f"{role}_token_id": token_id for role, token_id in role_ids.items()}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in values.items()}

    # A template gets the texts of these two ids, and llama.cpp makes up an id that the file does not give.
    misread = [
        f"{role}_token"
        for role in ("bos", "eos")
        if role not in role_ids or converted.tokens[role_ids[role]] != vocabulary.special_tokens.get(f"{role}_token")
    ]
    if template := portable_template(vocabulary, misread):
        metadata["tokenizer.chat_template"] = template
    return metadata


def _role_ids(vocabulary: Vocabulary, size: int) -> dict[str, int]:
    """The tokens that llama.cpp knows by their role. Three of the roles end a reply."""
    ids = {}
    for role, variable in _VARIABLE_OF_ROLE.items():
        token = vocabulary.special_tokens.get(variable)
        token_id = vocabulary.tokenizer.token_to_id(token) if token else None
        if token_id is not None and token_id < size:
            ids[role] = token_id
    if vocabulary.prefix:
        ids["bos"] = vocabulary.prefix[0]
    other_stops = [token_id for token_id in vocabulary.stop_ids if token_id != ids.get("eos")]
    free_roles = [role for role in ("eos", "eot", "eom") if role not in ids]
    return ids | dict(zip(free_roles, other_stops, strict=False))


def general_name(bundle: Bundle) -> str:
    """The file's `general.name`, by which llama.cpp changes how it tokenizes: the tokenizer decides, not the folder."""
    name = _MODERN_BERT_NAME.sub(r"\1 \2", bundle.name)
    if not _suits_phi3_rule(bundle.vocabulary):
        return _PHI3_NAME.sub(r"\1 \2", name)
    return name if _PHI3_NAME.search(name) else f"{name} (Phi-3 tokenizer)"


def _suits_phi3_rule(vocabulary: Vocabulary) -> bool:
    """Whether most added tokens drop the whitespace after them, which llama.cpp does only for a Phi-3."""
    tokenizer = vocabulary.tokenizer
    if any(tokenizer.token_to_id(token) is None for token in ("</s>", *PHI3_UNSTRIPPED)):
        return False  # under that name, llama.cpp would not load the file
    added = tokenizer.get_added_tokens_decoder().values()
    strips = [token.rstrip for token in added if token.content not in PHI3_UNSTRIPPED]
    return 2 * sum(strips) > len(strips)


def text_differences(bundle: Bundle, path: Path) -> list[str]:
    """The ways in which llama.cpp, given the file at `path`, tokenizes or renders otherwise than the original."""
    vocabulary = bundle.vocabulary
    size = bundle.decoder.config.vocab
    emulator = Emulator(convert_vocabulary(vocabulary.tokenizer_json, size), _suits_phi3_rule(vocabulary))
    differences = Differences("llama.cpp", vocabulary.tokenizer)

    texts = probe_texts(vocabulary.tokenizer, size)
    texts["what looks like the end of a turn"] = END_TOKENS
    for kind, of_kind in texts.items():
        differences.compare_ids(kind, [(text, emulator.encode(text)) for text in of_kind])

    bos = vocabulary.prefix[:1]
    plain_ids = bos + vocabulary.tokenizer.encode("a", add_special_tokens=False).ids
    differences.compare_ids("the start or end of a plain prompt", [("a", plain_ids)], special_tokens=True)

    chat_ids = []
    for prompt in filter(None, (chat.render(vocabulary) for chat in CHATS)):
        ids = emulator.encode(prompt)
        chat_ids.append((prompt, ids if ids[:1] == bos else bos + ids))  # with or without the template's BOS
    differences.compare_ids("chat prompts", chat_ids)

    _compare_variables(differences, vocabulary)
    if missing := _missing_syntax(vocabulary.chat_template or ""):
        differences.add(f"cannot render the parts of the chat template that use {', '.join(missing)}")
    return differences.sentences


def _compare_variables(differences: Differences, vocabulary: Vocabulary) -> None:
    """llama.cpp sets variables that transformers leaves to the template's own defaults."""
    chat = CHATS[0]
    expected = chat.render(vocabulary)
    for name, value in {"enable_thinking": True, "date_string": f"{date.today():%d %b %Y}"}.items():
        if expected and name in (vocabulary.chat_template or ""):
            prompt = chat.render(vocabulary, {name: value})
            if prompt and prompt != expected:
                differences.add_prompt(chat, prompt, expected, f", since it sets {name}")


def _missing_syntax(template: str) -> list[str]:
    tokens = [(kind, text) for kind, text in lex(template) if kind != "whitespace"]
    missing = set()
    for (previous_kind, previous), (_, name) in pairwise(tokens):
        if previous_kind == "block_begin" and not name.startswith("end") and name not in _STATEMENTS:
            missing.add(f"the statement `{name}`")
        elif (previous_kind, previous) == ("operator", "|") and name not in _FILTERS:
            missing.add(f"the filter `{name}`")
    return sorted(missing)
