"""The decoder's forward pass, as a program for the kernels."""

import numpy as np
from numpy.typing import NDArray

from quant.formats import TILE_ROWS
from runtime_cpu.cache import Cache
from runtime_cpu.description import Block, Decoder
from runtime_cpu.program import Product, Program, Source, odd_rotation, product_fields, stride
from runtime_cpu.records import ATTENTION, CHUNK, EMBEDDING, PRODUCT, Kind
from runtime_cpu.team import address, pages


class Forward:
    """Tasks for up to `tokens` tokens: `body` takes `ids` to `hidden`, and `head` takes that to `logits`."""

    def __init__(self, decoder: Decoder, cache: Cache, tokens: int, threads: int) -> None:
        self._config = config = decoder.config
        self._cache = cache
        self.program = program = Program(tokens, threads)
        self.ids = pages(tokens, np.int64)
        self.hidden = program.buffer("hidden", config.hidden)
        self._embed(decoder)
        for index, block in enumerate(decoder.blocks):
            self._attention(block, index)
            self._mlp(block)
        self.body = program.finish()

        logits, table = program.buffer("logits", config.table_rows), decoder.head or decoder.embedding
        source = Source(self.hidden, decoder.final, config.norm_epsilon)
        outs = _split(logits, [band.rows for band in table])
        program.products([Product(source, band, out) for band, out in zip(table, outs, strict=True)])
        self.head, self.logits = program.finish(), logits[:, : config.vocab]

    def _embed(self, decoder: Decoder) -> None:
        program, width = self.program, self._config.hidden
        bands = [product_fields(band, 0, len(band.codes)) for band in decoder.embedding]
        spec = {
            "ids": address(self.ids),
            "bands": program.records(PRODUCT, *bands),
            "width": width,
            "gain": address(decoder.outlet.gain),
            "hartley": address(odd_rotation(width)) if decoder.outlet.rotated else 0,
            "out": address(self.hidden),
            "stride": stride(self.hidden),
        }
        program.over_tokens(Kind.EMBED, program.records(EMBEDDING, spec))

    def _from_residual(self, block: Block, inlet: str) -> NDArray:
        """Run the layers that read the normalized residual. Their outputs lie side by side."""
        linears = [block.linears[name] for name in self._config.readers[inlet]]
        widths = [linear.segments[0][-1].rows for linear in linears]
        out = self.program.buffer(inlet, sum(widths))
        source = Source(self.hidden, block.inlets[inlet], self._config.norm_epsilon)
        self.program.linears(source, list(zip(linears, _split(out, widths), strict=True)))
        return out

    def _mlp(self, block: Block) -> None:
        gate = self._from_residual(block, "mlp")[:, : self._config.intermediate]
        source = Source(gate, block.inlets["gated"], gated=True)
        self.program.linears(source, [(block.linears["down"], self.hidden)], accumulate=True)

    def _attention(self, block: Block, index: int) -> None:
        config, program, latent = self._config, self.program, block.latent
        attended = program.buffer("attended", config.heads * config.head_dim)
        mixed = program.buffer("mixed", config.heads * latent.expansion.columns) if latent else attended
        spec = self._attention_record(block, index, self._from_residual(block, "attention"), mixed)
        program.over_tokens(Kind.TURN, spec)
        if program.tokens == 1:
            program.stage(Kind.ATTEND_CHUNKS, spec, program.threads)
            program.stage(Kind.MERGE, spec, min(program.threads, config.heads))
        else:
            program.over_tokens(Kind.ATTEND_TOKENS, spec)
        if latent:
            expansions = []
            for head, (values, out) in enumerate(
                zip(np.hsplit(mixed, config.heads), np.hsplit(attended, config.heads), strict=True)
            ):
                first = head * config.kv_heads // config.heads * config.head_dim
                expansions.append(Product(Source(values), latent.expansion.cut(first, first + config.head_dim), out))
            program.products(expansions)
        program.linears(
            Source(attended, block.inlets["attended"]), [(block.linears["o"], self.hidden)], accumulate=True
        )

    def _attention_record(self, block: Block, index: int, projected: NDArray, out: NDArray) -> int:
        config, program, cache = self._config, self.program, self._cache
        shape = block.cache_shape(config)
        if block.latent:
            pairs, mix = block.latent.pairs.copy(), block.latent.mix  # the checked indices must not change under us
        else:
            pairs = np.arange(shape.width // 2, dtype=np.int32)
            mix = np.tile(np.array([1, 0], np.float32), (config.kv_heads, len(pairs)))
        partials = cache.chunks * config.heads * (shape.width + TILE_ROWS)
        program.reserve(4 * max(config.heads * CHUNK, shape.width), 4 * partials)
        queries = program.buffer("queries", config.heads * shape.width)
        spec = {
            "source": address(projected),
            "stride": stride(projected),
            "heads": config.heads,
            "kv_heads": config.kv_heads,
            "cache_heads": shape.heads,
            "head_dim": config.head_dim,
            "width": shape.width,
            "pairs": program.keep(pairs),
            "mix": program.keep(mix * np.float32(config.attention_scale)),
            "turns": address(cache.turns),
            "queries": address(queries),
            "queries_stride": stride(queries),
            "cache": address(cache.blocks[index]),
            "chunk_stride": cache.blocks[index].strides[0],
            "item_bytes": cache.blocks[index].itemsize,
            "partials": address(program.buffer("partials", partials)) if program.tokens == 1 else 0,
            "out": address(out),
            "out_stride": stride(out),
            "out_width": out.shape[1] // config.heads,
        }
        return program.records(ATTENTION, spec)


def _split(buffer: NDArray, widths: list[int]) -> list[NDArray]:
    return np.split(buffer, np.cumsum(widths[:-1], dtype=int), axis=1)
