"""How llama.cpp tokenizes with a file's vocabulary, for exports on machines that do not have it.

It has no normalizer, and no settings for single added tokens. The tests hold this against `llama-tokenize`.
"""

import string
from itertools import pairwise

from gguf import TokenType
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from targets.llama_cpp.vocabulary import ByteLevelBpe, GgufVocabulary, SentencePiece

PHI3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")
"""In a model named as Phi-3, whitespace is dropped after every added token but these."""
END_TOKENS = (
    "</s> <EOT> <end_of_turn> <end_of_utterance> <eos> <|call|> <|end_of_text|> <|endoftext|> <|end|> <|eom_id|> "
    "<|eot_id|> <|im_end|> <|return|>"
).split()
"""llama.cpp takes a token with one of these texts for a control token, whatever its type in the file."""
_ADDED_TYPES = TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN


class Emulator:
    def __init__(self, vocabulary: GgufVocabulary, named_phi3: bool) -> None:
        self._model = vocabulary.model
        self._ids = {token: token_id for token_id, token in enumerate(vocabulary.tokens)}
        self._named_phi3 = named_phi3
        rows = zip(vocabulary.tokens, vocabulary.types, strict=True)
        added = [token for token, token_type in rows if token_type in _ADDED_TYPES or token in END_TOKENS]
        self._added_tokens = sorted(added, key=lambda token: -len(token.encode()))
        if isinstance(self._model, ByteLevelBpe):
            self._bpe = _bpe_tokenizer(self._model, self._ids)

    def encode(self, text: str) -> list[int]:
        """With special tokens parsed, and no BOS added."""
        ids = []
        for fragment in self._partition(text):
            if isinstance(fragment, int):
                ids.append(fragment)
            elif isinstance(self._model, SentencePiece):
                ids += self._join_pieces(self._model, fragment)
            else:
                ids += self._bpe.encode(fragment).ids
        return ids

    def _partition(self, text: str) -> list[str | int]:
        """The ids of added tokens, and the texts between them. The longest token is matched first, wherever it is."""
        fragments: list[str | int] = [text]
        for token in self._added_tokens:
            if token in text:
                fragments = [part for fragment in fragments for part in self._split_at(token, fragment)]
        return [fragment for fragment in fragments if fragment != ""]

    def _split_at(self, token: str, fragment: str | int) -> list[str | int]:
        if isinstance(fragment, int):
            return [fragment]
        strips = self._named_phi3 and token not in PHI3_UNSTRIPPED
        first, *rest = fragment.split(token)
        parts: list[str | int] = [first]
        for following in rest:
            parts += [self._ids[token], following.lstrip(string.whitespace) if strips else following]
        return parts

    def _join_pieces(self, model: SentencePiece, text: str) -> list[int]:
        pieces = list((f" {text}" if model.space_prefix else text).replace(" ", "▁"))
        while True:
            joined = enumerate(left + right for left, right in pairwise(pieces))
            candidates = [(-model.scores[self._ids[token]], at, token) for at, token in joined if token in self._ids]
            if not candidates:
                break
            _, at, token = min(candidates)
            pieces[at : at + 2] = [token]
        ids = []
        for piece in pieces:
            tokens = [piece] if piece in self._ids else [f"<0x{byte:02X}>" for byte in piece.encode()]
            ids += [self._ids.get(token, -1) for token in tokens]
        return ids


def _bpe_tokenizer(model: ByteLevelBpe, ids: dict[str, int]) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(ids, model.merges, ignore_merges=model.splitter.ignores_merges))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in model.splitter.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    return tokenizer
