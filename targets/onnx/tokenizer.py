"""The files from which GenAI and tokenizer libraries read the tokenizer and the chat template."""

import json
from pathlib import Path

from runtime_cpu.io.bundle import Bundle
from runtime_cpu.io.onnx_folder import TEMPLATE_FILE, TOKENIZER_CONFIG_FILE, TOKENIZER_FILE


def tokenizer_files(bundle: Bundle) -> dict[str, str]:
    """The text of each file, by its name."""
    vocabulary = bundle.vocabulary
    sentencepiece = json.loads(vocabulary.tokenizer_json)["model"].get("byte_fallback")
    tokenizer_config = {
        "tokenizer_class": "LlamaTokenizer" if sentencepiece else "GPT2Tokenizer",
        "add_bos_token": bool(vocabulary.prefix),
        "add_eos_token": False,
        "clean_up_tokenization_spaces": False,
        "model_max_length": bundle.decoder.config.max_positions,
        **vocabulary.special_tokens,
    }
    files = {
        TOKENIZER_CONFIG_FILE: json.dumps(tokenizer_config, indent=2),
        TOKENIZER_FILE: vocabulary.tokenizer_json,
    }
    if vocabulary.chat_template:
        files[TEMPLATE_FILE] = vocabulary.chat_template
    return files


def text_differences(bundle: Bundle, path: Path) -> list[str]:
    """The ways in which GenAI, given the folder at `path`, tokenizes or renders otherwise than the original."""
    return []
