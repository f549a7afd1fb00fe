"""The flat records that the kernels share with each other, and with Python and C.

A *step* runs the model on one token or a batch of them. It is a list of *stages*, each of which waits for the one
before. A stage is cut into *tasks*, which threads claim. The strides of float buffers count floats; all others, bytes.
"""

from enum import IntEnum

from runtime_cpu.kernels.dsl.layout import Address, Record

CHUNK = 64
"""Positions in a chunk of the KV cache."""
DEFAULT_CONTEXT = 8192
RECENT = 64
"""How many of the context's last tokens the repeat penalty applies to."""
SAMPLER_BYTES = 12
"""Of a sampler's memory, for each token of the vocabulary."""
KEY_BASE = 0x100000001B3

# The memory that an engine's threads share: the scheduler's counters, then a `Step`.
STEP_AT = 128
TEAM_BYTES = 256


class Status(IntEnum):
    """What an entry point returns. The C API has the same codes."""

    OK = 0
    ARGUMENT = 1
    IO = 2
    DAMAGED = 3
    VERSION = 4
    MEMORY = 5
    CONTEXT_FULL = 6
    NOT_FINITE = 7


class Activation(IntEnum):
    """NONE, and each of the config's ACTIVATIONS."""

    NONE = 0
    SILU = 1
    GELU = 2
    RELU = 3


class TaskKind(IntEnum):
    """`runtime_cpu.kernels.tasks` says what each does."""

    EMBED = 0
    PREPARE = 1
    MATMUL = 2
    PREPARE_AND_MATVEC = 3
    ROPE_AND_CACHE = 4
    ATTEND_CHUNKS = 5
    MERGE_CHUNKS = 6
    ATTEND_TOKENS = 7
    ADD_NORMED = 8
    SCATTER = 9


class Permutation(Record):
    """Of a `ThinFactor`: which of `width` channels are its `rank` pivots, and which the rest."""

    width: int
    rank: int
    rest: Address
    """int32 [width - rank], rising."""
    moves: Address
    """int32 [move_count, 2], rising: a channel and its place among the pivots. Each starts a run of up to 16."""
    move_count: int


class Input(Record):
    """How a buffer of floats becomes a matrix's input: centring, activation, norm, gain, rotation, quantization."""

    source: Address
    """float32 [tokens, width]. With a gated activation, each row goes on with the `width` values that it multiplies."""
    stride: int
    width: int
    gain: Address
    """float16 [width]. Without one, the source is taken as it is."""
    centred: bool
    activation: int
    normed: bool
    epsilon: float
    rotation: Address
    """float32 [odd, odd]: the Hartley factor of the rotation, if there is one."""
    permutation: Address
    """For a thin factor: the matrix takes only the rest of the channels, and the pivots go to `pivots`."""
    pivots: Address
    """float32 [tokens, rank]"""
    pivots_stride: int
    columns: int
    """How many channels the matrix takes."""
    stage: int
    """While planning: the first stage of its group that can read the source."""
    is_float: bool
    """Whether the result stays float32, rather than being quantized to int8."""
    rows: Address
    """The results, laid out as `ops.activations` says, unless each thread prepares its own."""
    row_stride: int


class Matmul(Record):
    """out = input × matrixᵀ + bias, for a packed matrix or a run of its tiles."""

    format: int
    """Its place in FORMATS."""
    is_float: bool
    codes: Address
    scales: Address
    """bfloat16 [16 × tiles]"""
    tiles: int
    """Rows / 16"""
    steps: int
    """Columns / 32"""
    tile_bytes: int
    input: Address
    """An `Input`."""
    bias: Address
    """float16 [16 × tiles]"""
    out: Address
    """float32 [tokens, 16 × tiles]"""
    out_stride: int
    accumulate: bool
    """Whether to add to `out`, rather than overwrite it."""
    stage: int
    """While planning: which stage of its group it runs in."""


class Scatter(Record):
    """The end of a layer whose second factor is thin: put its outputs in order, and add the bias."""

    permutation: Address
    source: Address
    """float32 [tokens, width]: the pivots, then the rest."""
    stride: int
    bias: Address
    out: Address
    out_stride: int
    accumulate: bool
    following: Address
    """The group's next one."""


class Embedding(Record):
    engine: Address
    ids: Address
    """int64 [tokens]"""
    bands: Address
    """A `Matmul` for each band of rows, of which only the matrix is filled in."""
    positions: Address
    """Likewise, the matrix of learned positions."""
    rotation: Address
    gain: Address
    out: Address
    """float32 [tokens, hidden]"""
    out_stride: int
    rope: Address
    """Written here, complex64 [tokens, 2, head_dim / 2]: RoPE's factors at the global and the local frequencies."""


class Attention(Record):
    """One block's attention. `LowRankCache` explains `pairs`, `mix` and `blend`; a full cache gets trivial ones."""

    heads: int
    kv_heads: int
    head_dim: int
    window: int
    qkv: Address
    """float32 [tokens, queries + keys + values]"""
    qkv_stride: int
    query_norm: Address
    """float16 [head_dim]"""
    key_norm: Address
    epsilon: float
    rope: Address
    """The first token's factors in `Embedding.rope`."""
    cache_heads: int
    width: int
    """Of a cached key, and of a cached value."""
    pairs: Address
    """int32 [width / 2]"""
    mix: Address
    """complex64 [kv_heads, width / 2], times the attention's scale."""
    blend: Address
    """complex64 [kv_heads, width / 2]"""
    queries: Address
    """float32 [tokens, heads, width], in the cache's space."""
    queries_stride: int
    cache: Address
    """This block's part of the first chunk."""
    chunk_stride: int
    item_bytes: int
    """2 for a cache of float16, 4 for float32."""
    partials: Address
    """In decoding, float32 [chunks, heads, width + 16]: each chunk's own softmax."""
    out: Address
    """float32 [tokens, heads, out_width]"""
    out_stride: int
    out_width: int


class PostNorm(Record):
    """residual += RMSNorm(update)"""

    update: Address
    residual: Address
    stride: int
    width: int
    gain: Address
    epsilon: float


class Task(Record):
    kind: int
    operands: Address
    """Records of the type that the kind takes."""
    count: int
    """How many there are."""
    part: int
    """Its place among the tasks of its stage."""
    parts: int
    upcoming: Address
    """Weights that are worth prefetching after it."""


class Step(Record):
    tasks: Address
    count: int
    tokens: int
    position: int
    """Of the first token."""
    scratch: Address
    scratch_bytes: int
    """For each thread. Any operator may overwrite the start."""
    private: int
    """From this offset on, a thread's scratch lasts for a whole task."""


class Plan(Record):
    """The tasks of a step."""

    engine: Address
    tokens: int
    """The most in a step."""
    tasks: Address
    count: int
    capacity: int
    tail_start: int
    """The first task after the last mixer. Those before it take `ids` to `hidden` and fill the cache. The rest take
    `hidden` to `logits`, so they run only for the tokens whose logits are wanted."""
    ids: Address
    hidden: Address
    """The residual, float32 [tokens, hidden]."""
    logits: Address
    logits_stride: int
    attention: Address
    """An `Attention` for each block."""
    buffers: Address
    """An address and a size for each purpose."""
    queue: Address
    """The `Matmul`s of the group that is being planned."""
    queued: int
    scatters: Address
    """A linked list of that group's `Scatter`s."""
    latent_bytes: int
    """Taken so far by the results of that group's first factors."""


class Entry(Record):
    """A file's tensor or metadata value, in a directory sorted by key."""

    key: int
    """`key_of` its name."""
    address: Address
    size: int
    unread: bool
    """Cleared when it is looked up. A file with an entry that stays unread is damaged."""


class Engine(Record):
    # The host fills these in.
    directory: Address
    entries: int
    allocate: Address
    """allocate(owner, bytes) gives zeroed pages that last as long as the engine, or 0."""
    owner: Address
    threads: int
    context: int

    # The host reads these.
    vocab: int
    max_positions: int
    kv_bytes_per_token: int
    team: Address
    """What helper threads pass to `assist`."""
    logits: Address
    pending: int
    """Tokens of the request that have yet to run."""

    # The file's metadata, as `FlatConfig` explains it. Lists hold int64 or float64.
    blocks: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    activation: int
    centred: bool
    learned_positions: bool
    head_norms: bool
    post_norms: bool
    norm_epsilon: float
    head_norm_epsilon: float
    attention_scale: float
    windows: Address
    cache_heads: Address
    frequencies: Address
    local_frequencies: Address
    long_frequencies: Address
    long_threshold: int
    amplitude: float

    # What planning keeps and finds.
    arena: Address
    """Free memory for small records."""
    arena_left: int
    rotations: Address
    """A linked list of `Rotation`s."""
    is_quantized: bool
    """Whether any linear layer is."""
    work_bytes: int
    """The scratch that a thread needs before `Step.private`."""
    private_bytes: int
    decode_plan: Address
    prefill_plan: Address

    # The request.
    history: Address
    """int32 [context]: the id at each position."""
    stop: int
    """The position after its last token."""
    first_kept: int
    """The first position whose logits it wants."""
    out: Address
    """Where those go."""
    is_long: bool
    """Whether the cached keys were rotated at LongRoPE's long frequencies."""


class Rotation(Record):
    following: Address
    width: int
    hartley: Address


class Sampler(Record):
    vocab: int
    temperature: float
    top_k: int
    top_p: float
    repeat_penalty: float
    uniform: float
    """A fresh random number below 1."""
    memory: Address
    """SAMPLER_BYTES × (vocab + RECENT) bytes, zero at first."""
    drawn: int
    """How many of the context's last tokens, at most RECENT, the host has written at the start of `memory` as int32."""
    token: int
    """The result."""


# What hosts allocate, as NumPy types.
ENTRY = Entry.dtype
ENGINE = Engine.dtype
SAMPLER = Sampler.dtype


def key_of(name: bytes) -> int:
    """A polynomial hash, so that the key of a name follows from the keys of its parts. It wraps as an int64."""
    key = 0
    for byte in name:
        key = (key * KEY_BASE + byte) % 2**64
    return key if key < 2**63 else key - 2**64
