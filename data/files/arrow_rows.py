"""Reads the rows of Parquet files and of Hugging Face data sets. `pyarrow` and `datasets` are optional dependencies."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from oneloop.data.files.sizes import ROW_BYTES, MemoryBudget
from oneloop.data.files.table_rows import column_name
from oneloop.runtime.errors import UserError, summarize_error

# Batches are small, since each row may be as long as a row can be, which the file's metadata need not show.
BATCH_ROWS = 16


class ArrowStruct(dict[str, Any]):
    """A dict that came from an Arrow struct, and so has the keys of all rows of its column, with None as padding."""


def without_padding(value: Any) -> Any:
    """Return a copy of nested lists and dicts without the None values with which Arrow pads its structs.

    A None in any other dict stays, since the user wrote it as a null in JSON.
    """
    if isinstance(value, dict):
        is_padded = isinstance(value, ArrowStruct)
        return {key: without_padding(item) for key, item in value.items() if not (is_padded and item is None)}
    if isinstance(value, list):
        return [without_padding(item) for item in value]
    return value


def read_parquet(
    path: str, budget: MemoryBudget | None = None, image_columns: Collection[str] = ()
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield `(origin, row)` for each row of a Parquet file, where `origin` names the row in error messages.

    A file whose metadata shows that it exceeds `budget` is refused before its first row. Image columns do not count.
    """
    try:
        import pyarrow.parquet
    except ImportError:
        raise UserError(f"{path}: Parquet needs `pip install pyarrow`.") from None
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            if budget:
                budget.check(_estimate_bytes(file.metadata, image_columns))
            rows = (row for batch in file.iter_batches(BATCH_ROWS, use_threads=False) for row in batch.to_pylist())
            nested_types = _nested_column_types(file.schema_arrow)
            for number, row in enumerate(rows, 1):
                yield f"{path}, row {number}", _convert_nested_columns(row, nested_types, decode_json=True)
                # A Parquet page of images is large, and the allocator keeps several.
                if image_columns and number % (4 * BATCH_ROWS) == 0:
                    pyarrow.default_memory_pool().release_unused()
        del rows
        pyarrow.default_memory_pool().release_unused()
    except UserError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read as Parquet ({summarize_error(error)}).") from None


def _estimate_bytes(metadata: Any, image_columns: Collection[str]) -> int:
    """Estimate from a Parquet file's metadata how many bytes of memory its rows take, without their image columns."""
    total = metadata.num_rows * ROW_BYTES
    for group_index in range(metadata.num_row_groups):
        row_group = metadata.row_group(group_index)
        for column_index in range(row_group.num_columns):
            chunk = row_group.column(column_index)
            top_level_name = chunk.path_in_schema.partition(".")[0]
            if column_name(top_level_name) not in image_columns:
                total += chunk.total_uncompressed_size
    return total


def read_data_set(
    name: str, subset: str | None, split: str, image_columns: Collection[str] = ()
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield `(origin, row)` for each row of a Hugging Face data set's split. `origin` names the row in error messages.

    `name` is a name on the hub, a folder that is laid out like a hub data set, or a folder that `save_to_disk` wrote.
    The images in `image_columns` are not decoded.
    """
    label = ":".join(part for part in (name, subset, split) if part)
    try:
        import datasets
    except ImportError:
        raise UserError(f"{label}: a hub data set needs `pip install datasets`.") from None
    saved_splits = {} if subset else _saved_splits(Path(name))
    if saved_splits and split not in saved_splits:
        raise UserError(f"{label}: no such split. It has {', '.join(saved_splits)}.")
    try:
        if saved_splits:
            rows = datasets.load_from_disk(str(saved_splits[split]))
        else:
            rows = datasets.load_dataset(name, subset, split=split)
        for column, feature in rows.info.features.items():
            if column_name(column) in image_columns:
                _disable_image_decoding(feature)
        nested_types = _nested_column_types(rows.features.arrow_schema)
        for number, row in enumerate(rows, 1):
            # `datasets` has decoded any JSON already.
            yield f"{label}, row {number}", _convert_nested_columns(row, nested_types, decode_json=False)
    except Exception as error:  # The hub, the network and each file format raise errors of their own.
        raise UserError(
            f"Cannot load the data set {label} ({summarize_error(error.__cause__ or error)}).\n"
            "The form is NAME:SPLIT or NAME:SUBSET:SPLIT."
        ) from None


def _nested_column_types(schema: Any) -> dict[str, Any]:
    """Return the Arrow type of each column that may hold a struct or JSON."""
    return {field.name: field.type for field in schema if field.type.num_fields or _is_json(field.type)}


def _is_json(arrow_type: Any) -> bool:
    """Whether an Arrow type is the extension type `arrow.json`."""
    return getattr(arrow_type, "extension_name", None) == "arrow.json"


def _convert_nested_columns(row: dict[str, Any], nested_types: dict[str, Any], decode_json: bool) -> dict[str, Any]:
    """Return a copy of the row in which each dict from an Arrow struct is marked as the dict subclass `ArrowStruct`.

    `nested_types` has the Arrow type of each column to convert. With `decode_json`, values of Arrow's JSON type are
    parsed too.
    """
    import pyarrow

    def convert(value: Any, arrow_type: Any) -> Any:
        """Return the value with its Arrow structs as `ArrowStruct` dicts, and with `decode_json` its JSON parsed."""
        if _is_json(arrow_type):
            return json.loads(value) if decode_json and isinstance(value, str) else value
        if isinstance(value, dict) and pyarrow.types.is_struct(arrow_type):
            field_types = {field.name: field.type for field in arrow_type}
            return ArrowStruct({key: convert(item, field_types.get(key)) for key, item in value.items()})
        if isinstance(value, list) and hasattr(arrow_type, "value_type"):
            return [convert(item, arrow_type.value_type) for item in value]
        return value

    return row | {name: convert(row[name], arrow_type) for name, arrow_type in nested_types.items()}


def _disable_image_decoding(feature: Any) -> None:
    """Set `decode = False` in place on each `Image` within a `datasets` feature, so that images come as bytes or paths.

    `cast_column` would do the same, but would rewrite a column that holds lists of images.
    """
    if type(feature).__name__ == "Image":
        feature.decode = False
    if isinstance(feature, dict):
        for inner in feature.values():
            _disable_image_decoding(inner)
    elif getattr(feature, "feature", None):
        _disable_image_decoding(feature.feature)


def _saved_splits(folder: Path) -> dict[str, Path]:
    """Return the folders that `save_to_disk` wrote, by split. A data set that was saved without splits is `train`."""
    if any(folder.glob("*.arrow")) and (folder / "state.json").exists():
        return {"train": folder}
    return {state.parent.name: state.parent for state in sorted(folder.glob("*/state.json"))}
