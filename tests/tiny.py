"""Small models and text for tests."""

import random
import shutil
from dataclasses import replace
from functools import cache
from itertools import cycle

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from exporter.allocate.placeholder import placeholder_decoder, random_matrices
from exporter.models.layout import Band, Form, Layout, Side
from exporter.nn.embedding import EmbeddingNet, final_features
from quant.formats import FORMATS
from runtime_cpu.io.bundle import Bundle
from runtime_cpu.ir.config import CacheShape
from runtime_cpu.ir.flat_config import FlatConfig
from runtime_cpu.text.vocabulary import Vocabulary

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|{{ message.role }}|>{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
SPECIAL = ["<s>", "</s>", "<|end|>", "<|user|>", "<|assistant|>", "<|system|>"]
_WORDS = [
    "the|a|every|some|that",
    "quick|sleepy|green|naïve|tiny|ancient",
    "fox|robot|river|teacher|garden|engine|猫",
    "follows|paints|remembers|carries|ignores",
    "bridges.|lanterns.|numbers.|letters.\n|🙂.",
]


def text(sentences, seed=0):
    chooser = random.Random(seed)
    return " ".join(chooser.choice(words.split("|")) for _ in range(sentences) for words in _WORDS)


@cache
def tokenizer():
    made = Tokenizer(models.BPE())
    made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=340, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    made.train_from_iterator([text(300)], trainer)
    made.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return made


def save_model(folder, kind="llama", train_steps=0, shard_size="1GB", **settings):
    """A model from transformers, with norms and biases that are not trivial."""
    torch.manual_seed(0)
    shape = {"hidden_size": 96, "intermediate_size": 160, "num_attention_heads": 6, "num_key_value_heads": 2}
    shape |= {"head_dim": 32, "num_hidden_layers": 2, "max_position_embeddings": 128, "tie_word_embeddings": True}
    shape |= {"vocab_size": 345, "initializer_range": 0.1, "bos_token_id": 0, "eos_token_id": 1}
    shape = {
        key: value
        for key, value in (({} if kind == "llama" else {"pad_token_id": 1}) | shape | settings).items()
        if value is not ...
    }
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **shape))
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    ids = torch.tensor(tokenizer().encode(text(2000, seed=1)).ids)
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    for _ in range(train_steps):
        batch = ids.unfold(0, 128, 1)[torch.randint(len(ids) - 128, [4])]
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.generation_config.eos_token_id = [1, 2]
    model.save_pretrained(folder, max_shard_size=shard_size)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer(), bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    return folder


def transformers_logits(folder, ids):
    with torch.no_grad():
        return transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([ids])).logits[0].float().numpy()


FLAT_CONFIG = FlatConfig(96, 160, 8, 4, 16, 345, 4096, 1e-5, 0.25, tuple(0.5**pair for pair in range(8)))
CONFIG = FLAT_CONFIG.with_blocks(2)


def random_bundle(name="e8p", rank=64, cache=CacheShape(2, 16), tied=True, bands=None, blocks=None):  # noqa: B008
    """Random codes, with random gains, biases and cache projection. `blocks` are each block's forms."""
    number_format = FORMATS[name]
    rng = np.random.default_rng(1)
    bands = bands or (Band(CONFIG.embedding_rows, number_format),)
    blocks = blocks or (dict.fromkeys(CONFIG.blocks[0].shapes(), Form(number_format, rank)),) * 2
    decoder = placeholder_decoder(CONFIG, Layout(blocks, cache, bands, None if tied else bands), random_matrices(0))

    def vary(transform):
        width = len(transform.gain)
        return replace(transform, gain=(rng.uniform(0.5, 1.5, width) * rng.choice([-1, 1], width)).astype("f2"))

    def vary_linear(linear):
        thin = linear.thin
        if thin and thin.gain is not None:
            thin = replace(thin, gain=rng.uniform(0.5, 1.5, thin.rank).astype("f2"))
        return replace(linear, bias=rng.normal(0, 0.1, len(linear.bias)).astype("f2"), thin=thin)

    def vary_block(block):
        linears = {key: vary_linear(old) for key, old in block.linears.items()}
        low_rank_cache = block.low_rank_cache and replace(
            block.low_rank_cache,
            pairs=rng.integers(8, size=cache.width // 2, dtype=np.int32),
            mix=rng.standard_normal(block.low_rank_cache.mix.shape, np.float32),
        )
        return block.with_weights({key: vary(old) for key, old in block.transforms.items()}, linears, low_rank_cache)

    decoder = replace(
        decoder,
        blocks=[vary_block(block) for block in decoder.blocks],
        embedding_transform=vary(decoder.embedding_transform),
        head_transform=vary(decoder.head_transform),
    )
    vocabulary = Vocabulary(tokenizer().to_str(), (1, 2), TEMPLATE, {"bos_token": "<s>", "eos_token": "</s>"})
    return Bundle("random", decoder, vocabulary, 10**5)


def compact_bundle(*names):
    """Compact factors on either side, shared and not, beside plain and whole layers. Layers take formats in turn."""
    inputs, outputs = Side.INPUT, Side.OUTPUT
    first = dict.fromkeys(("q", "k", "v", "gate", "up"), (64, inputs)) | {"o": (96, inputs), "down": (64, outputs)}
    second = {"q": (32, outputs), "k": (None, None), "v": (32, outputs), "o": (64, outputs)}
    second |= {"gate": (64, outputs), "up": (32, None), "down": (32, inputs)}
    formats = cycle(FORMATS[name] for name in names)
    blocks = tuple(
        {name: Form(next(formats), block[name][0], compact=block[name][1]) for name in CONFIG.blocks[0].shapes()}
        for block in (first, second)
    )
    return random_bundle(names[0], cache=CacheShape(4, 16), blocks=blocks)


def mixed_bundle():
    """Bands, whole matrices and several segments, in several formats."""
    bands = tuple(Band(rows, FORMATS[name]) for rows, name in ((32, "int6"), (64, "f16"), (128, "e8p"), (128, "int3")))
    bundle = random_bundle("e8p", bands=bands)
    others = [random_bundle(*form).decoder.blocks[0].linears for form in (("int8", 32), ("int3", None), ("f16", 32))]
    blocks = []
    for block in bundle.decoder.blocks:
        linears = dict(block.linears)
        for index, (key, linear) in enumerate(block.linears.items()):
            extra = others[index % 3][key].segments
            linears[key] = replace(linear, segments=extra + linear.segments if blocks else linear.segments + extra)
        blocks.append(block.with_weights(linears=linears))
    return replace(bundle, decoder=replace(bundle.decoder, blocks=blocks))


def pytorch_logits(decoder, ids):
    """The same weights in float32 PyTorch, which rebuilds whole keys and values."""
    ends = EmbeddingNet(decoder, torch.float32)
    return ends.logits(final_features(ends, torch.tensor([ids]))[0]).numpy()


def program(name):
    """Its path, or skip the test."""
    return shutil.which(name) or shutil.which(name, path="/usr/sbin") or pytest.skip(f"{name} is not installed")


def token_ids(count, seed=0):
    return np.random.default_rng(seed).integers(345, size=count).tolist()
