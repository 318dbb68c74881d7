"""Rows of Parquet files and of hub data sets. Their libraries are optional."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from oneloop.data.files.sizes import ROW_BYTES, Budget
from oneloop.data.files.table_rows import column_name
from oneloop.runtime.errors import UserError, brief

BATCH_ROWS = 16  # few, as each may be as long as a row can be, which the file's metadata need not show


class Struct(dict[str, Any]):
    """A value of an Arrow struct. It has the keys of all rows of its column, with None for those that its row lacks."""


def without_padding(value: Any) -> Any:
    """Without the keys that Arrow has added. A null in JSON is one that the user wrote, and stays."""
    if isinstance(value, dict):
        is_padded = isinstance(value, Struct)
        return {key: without_padding(item) for key, item in value.items() if not (is_padded and item is None)}
    return [without_padding(item) for item in value] if isinstance(value, list) else value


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
            types = _nested_types(file.schema_arrow)
            for number, row in enumerate(rows, 1):
                yield f"{path}, row {number}", _as_written(row, types, decodes_json=True)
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
        types = _nested_types(rows.features.arrow_schema)
        for number, row in enumerate(rows, 1):
            yield f"{label}, row {number}", _as_written(row, types, decodes_json=False)  # `datasets` has decoded it.
    except Exception as error:  # the hub, the network and each format have their own
        raise UserError(
            f"Cannot load the data set {label} ({brief(error.__cause__ or error)}).\n"
            "The form is NAME:SPLIT or NAME:SUBSET:SPLIT."
        ) from None


def _nested_types(schema: Any) -> dict[str, Any]:
    """Of the columns that may hold a struct or JSON."""
    return {field.name: field.type for field in schema if field.type.num_fields or _is_json(field.type)}


def _is_json(arrow_type: Any) -> bool:
    return getattr(arrow_type, "extension_name", None) == "arrow.json"


def _as_written(row: dict[str, Any], types: dict[str, Any], decodes_json: bool) -> dict[str, Any]:
    """With values of the JSON type decoded, and with each struct marked as one."""
    import pyarrow

    def convert(value: Any, arrow_type: Any) -> Any:
        if _is_json(arrow_type):
            return json.loads(value) if decodes_json and isinstance(value, str) else value
        if isinstance(value, dict) and pyarrow.types.is_struct(arrow_type):
            fields = {field.name: field.type for field in arrow_type}
            return Struct({key: convert(item, fields.get(key)) for key, item in value.items()})
        if isinstance(value, list) and hasattr(arrow_type, "value_type"):
            return [convert(item, arrow_type.value_type) for item in value]
        return value

    return row | {name: convert(row[name], arrow_type) for name, arrow_type in types.items()}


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
