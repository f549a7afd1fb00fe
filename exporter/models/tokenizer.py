"""Read a model's tokenizer, chat template and stop tokens. An adapter's own come before its base's."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from exporter.job.reading import read_json, reading
from runtime_cpu.errors import require
from runtime_cpu.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


def read_vocabulary(folders: Sequence[Path], hf_config: PreTrainedConfig) -> Vocabulary:
    """`folders` is the model's, or an adapter's and then its base's."""
    from transformers import AutoTokenizer

    with_tokenizer = [folder for folder in folders if any((folder / name).is_file() for name in _TOKENIZER_FILES)]
    require(with_tokenizer, f"{folders[-1]} has no tokenizer.json")
    folder = with_tokenizer[0]
    with reading(f"the tokenizer in {folder}"):
        tokenizer = AutoTokenizer.from_pretrained(folder, config=hf_config, trust_remote_code=False)
        backend = tokenizer.backend_tokenizer
    if folder != folders[0]:
        with reading(f"the tokenizer's settings in {folders[0]}"):
            _apply_chat_settings(tokenizer, folders[0])

    # Special tokens may lack a row: Gemma's text models list one image token more than they have.
    ordinary = backend.get_vocab(with_added_tokens=False).values()
    added = [token for token, entry in backend.get_added_tokens_decoder().items() if not entry.special]
    vocab = hf_config.vocab_size
    require(
        max([*ordinary, *added], default=0) < vocab,
        f"the tokenizer has more tokens than the model's {vocab}: the one in {folder} is another model's, "
        "or the resized embedding was not saved",
    )

    stop_ids = _stop_ids(folders, hf_config.eos_token_id, tokenizer.eos_token_id)
    template = tokenizer.chat_template
    return Vocabulary(
        backend.to_str(),
        tuple(token for token in stop_ids if 0 <= token < vocab),
        template.get("default") if isinstance(template, dict) else template,
        {key: token for key, token in tokenizer.special_tokens_map.items() if isinstance(token, str)},
    )


def _apply_chat_settings(tokenizer: Any, folder: Path) -> None:
    """Those of an adapter that was saved with a template, but without the tokenizer itself."""
    if (folder / "tokenizer_config.json").is_file():
        stored = read_json(folder / "tokenizer_config.json")
        if isinstance(stored.get("chat_template"), list):
            stored["chat_template"] = {entry["name"]: entry["template"] for entry in stored["chat_template"]}
        for key in ("chat_template", "bos_token", "eos_token"):
            if stored.get(key):
                value = stored[key]
                setattr(tokenizer, key, value.get("content", value) if isinstance(value, dict) else value)
    if (folder / "chat_template.jinja").is_file():
        tokenizer.chat_template = (folder / "chat_template.jinja").read_text(encoding="utf-8")


def _stop_ids(folders: Sequence[Path], *others: object) -> list[int]:
    """Those in the folders' configs, then `others`. Each setting is an id, a list of them, or None."""
    paths = [folder / name for folder in folders for name in ("generation_config.json", "config.json")]
    settings = [read_json(path).get("eos_token_id") for path in paths if path.is_file()]
    ids: list[object] = []
    for setting in (*settings, *others):
        ids += setting if isinstance(setting, list) else [setting]
    return list(dict.fromkeys(token for token in ids if isinstance(token, int)))
