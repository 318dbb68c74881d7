"""Rows of Parquet files and of hub data sets. Their libraries are optional."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from oneloop.data.sizes import ROW_BYTES, Budget
from oneloop.data.table_rows import column_name
from oneloop.runtime.errors import UserError, brief

BATCH_ROWS = 16  # few, as each may be as long as a row can be, which the file's metadata need not show


def read_parquet(
    path: str, budget: Budget | None = None, images: Collection[str] = ()
) -> Iterator[tuple[str, dict[str, Any]]]:
    """The columns of `images` do not count against the budget."""
    try:
        import pyarrow.parquet
    except ImportError:
        raise UserError(f"{path}: Parquet needs `pip install pyarrow`.") from None
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            if budget:
                groups = map(file.metadata.row_group, range(file.num_row_groups))
                parts = (group.column(number) for group in groups for number in range(group.num_columns))
                held = (part for part in parts if column_name(part.path_in_schema.partition(".")[0]) not in images)
                budget.check(sum(part.total_uncompressed_size for part in held) + file.metadata.num_rows * ROW_BYTES)
            rows = (row for batch in file.iter_batches(BATCH_ROWS, use_threads=False) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield f"{path}, row {number}", row
                # A page of images is large, and the allocator keeps several.
                if images and number % (4 * BATCH_ROWS) == 0:
                    pyarrow.default_memory_pool().release_unused()
        del rows
        pyarrow.default_memory_pool().release_unused()
    except UserError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read as Parquet ({brief(error)}).") from None


def read_data_set(
    name: str, subset: str | None, split: str, images: Collection[str] = ()
) -> Iterator[tuple[str, dict[str, Any]]]:
    """`name` is on the hub, or a folder that is laid out like a hub data set or that `save_to_disk` wrote."""
    label = ":".join(filter(None, (name, subset, split)))
    try:
        import datasets
    except ImportError:
        raise UserError(f"{label}: a hub data set needs `pip install datasets`.") from None
    saved = {} if subset else _saved_splits(Path(name))
    if saved and split not in saved:
        raise UserError(f"{label}: no such split. It has {', '.join(saved)}.")
    try:
        rows = datasets.load_from_disk(str(saved[split])) if saved else datasets.load_dataset(name, subset, split=split)
        for feature in (feature for key, feature in rows.info.features.items() if column_name(key) in images):
            _leave_encoded(feature)
        for number, row in enumerate(rows, 1):
            yield f"{label}, row {number}", row
    except Exception as error:  # the hub, the network and each format have their own
        raise UserError(
            f"Cannot load the data set {label} ({brief(error.__cause__ or error)}).\n"
            "The form is NAME:SPLIT or NAME:SUBSET:SPLIT."
        ) from None


def _leave_encoded(feature: Any) -> None:
    """Its images then come as bytes or paths. `cast_column` would write a list of them anew."""
    if type(feature).__name__ == "Image":
        feature.decode = False
    for inner in feature.values() if isinstance(feature, dict) else filter(None, [getattr(feature, "feature", None)]):
        _leave_encoded(inner)


def _saved_splits(folder: Path) -> dict[str, Path]:
    """The folders that `save_to_disk` wrote, by split. A data set that was saved without splits is `train`."""
    if any(folder.glob("*.arrow")) and (folder / "state.json").exists():
        return {"train": folder}
    return {state.parent.name: state.parent for state in sorted(folder.glob("*/state.json"))}
