"""The rows of Parquet and Arrow files, and of hub datasets, as records."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from exporter.data.streams import open_bytes
from exporter.data.values import Record

_BATCH_ROWS = 64


def read_parquet_records(path: Path) -> Iterator[Record]:
    from pyarrow import parquet

    with open_bytes(path) as stream:
        table = parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        for batch in table.iter_batches(_BATCH_ROWS, use_threads=False):
            yield from _rows(batch)


def read_arrow_records(path: Path) -> Iterator[Record]:
    """Arrow's file format, or the stream format that `datasets` saves."""
    from pyarrow import ipc

    with open_bytes(path) as stream:
        is_file_format = stream.read(6) == b"ARROW1"
        stream.seek(0)
        if is_file_format:
            table = ipc.open_file(stream)
            batches = (table.get_batch(index) for index in range(table.num_record_batches))
        else:
            batches = ipc.open_stream(stream)
        for batch in batches:
            yield from _rows(batch)


def read_hub_records(name: str, config: str | None, split: str) -> Iterator[Record]:
    import datasets

    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    return map(_record, datasets.load_dataset(name, name=config, split=split, streaming=True))


def _rows(batch: Any) -> Iterator[Record]:
    for start in range(0, len(batch), _BATCH_ROWS):
        yield from map(_record, batch.slice(start, _BATCH_ROWS).to_pylist())


def _record(row: Record) -> Record:
    return {name: _without_padding(cell) for name, cell in row.items()}


def _without_padding(value: Any) -> Any:
    """Arrow gives each object in a column the keys of all the others, as nulls, which a template would print."""
    if isinstance(value, dict):
        return {key: _without_padding(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_padding(item) for item in value]
    return value
