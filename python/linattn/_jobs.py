"""The settings of batch jobs, and their records and results as lists and tables."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypedDict

from . import _linattn
from ._generation import Options

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

    from ._model import BaseModel

#: A job as the native module takes it, before it becomes JSON.
Settings: TypeAlias = dict[str, Any]


class JobOptions(TypedDict, total=False):
    field: str | None
    system: str | None
    user: str | None
    thinking: bool | None
    truncate: int | None
    keep: str | Sequence[str]
    skip_bad: bool
    shard: tuple[int, int] | None
    output: str | os.PathLike[str] | None
    resume: bool
    format: str | None


class ScoreOptions(JobOptions, total=False):
    context_field: str | None
    per_token: bool


class GenerateOptions(JobOptions, Options, total=False):
    schema: Mapping[str, Any] | None
    n: int | None
    logprobs: int | None
    record_settings: bool | None
    streams: int


def _settings(task: Settings, options: Mapping[str, Any]) -> Settings:
    for name in options.keys() - JobOptions.__annotations__.keys():
        raise TypeError(f"got an unexpected keyword argument {name!r}")
    keep, shard, output = options.get("keep", []), options.get("shard"), options.get("output")
    return {
        **options,
        "task": task,
        "keep": [keep] if isinstance(keep, str) else list(keep),
        "shard": None if shard is None else dict(zip(("index", "count"), shard, strict=True)),
        "output": None if output is None else os.fspath(output),
    }


def _take(options: dict[str, Any], names: Iterable[str]) -> Settings:
    return {name: value for name in names if (value := options.pop(name, None)) is not None}


def scoring(options: ScoreOptions) -> Settings:
    rest = dict(options)
    return _settings({"score": _take(rest, ["context_field", "per_token"])}, rest)


def embedding(pooling: str, options: JobOptions) -> Settings:
    return _settings({"embed": pooling}, options)


def classifying(model: BaseModel, labels: Sequence[str] | None, options: JobOptions) -> Settings:
    if isinstance(labels, str):
        raise TypeError("labels must be a list of strings, not one string")
    own, of_tokens = model._native.classifier() or ([], False)
    if of_tokens and labels is None:
        return _settings({"tag": None}, options)
    return _settings({"classify": own if labels is None else list(labels)}, options)


def generating(options: GenerateOptions) -> Settings:
    rest = dict(options)
    own, outer = _take(rest, ["n", "logprobs", "record_settings", "special"]), _take(rest, ["streams", "draft"])
    own |= {name: json.dumps(schema) for name, schema in _take(rest, ["schema"]).items()}
    return _settings({"generate": {**own, "sampling": _take(rest, Options.__annotations__)}}, rest) | outer


def serving(name: str, context: int, streams: int, options: JobOptions) -> Settings:
    return _settings({"batch": {"name": name, "context": context}}, options) | {"streams": streams}


def _to_json(value: object) -> str:
    """NumPy's values become Python's, and others, such as dates, their text."""
    return json.dumps(value, default=lambda other: other.tolist() if hasattr(other, "tolist") else str(other))


def native(settings: Settings) -> _linattn.Job:
    """Drafts are a setting of the model, and not of the job."""
    return _linattn.Job(_to_json({name: value for name, value in settings.items() if name != "draft"}))


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=1)


def _columns_read(settings: Settings) -> set[str]:
    return {name for field in native(settings).fields() for name in (field, field.split(".")[0])}


def run_on_list(model: BaseModel, settings: Settings, records: Iterable[Any]) -> list[dict[str, Any]]:
    read = _columns_read(settings)

    def as_record(record: object) -> object:
        if isinstance(record, Mapping):
            return {name: value for name, value in record.items() if name in read}
        if isinstance(record, list | tuple):
            return {"messages": record}
        # Anything else is named as a record that has no text.
        return record if isinstance(record, str) else None

    lines = [_to_json(as_record(record)) for record in records]
    return [json.loads(line) for line in native(settings).run_on_list(model._weights.generator(settings), lines, warn)]


def _results(model: BaseModel | None, settings: Settings, table: pa.Table) -> pa.Table:
    """Without the kept columns, which are better taken than sent through JSON. An empty table needs no model."""
    import pyarrow as pa

    unkept: Settings = settings | {"keep": []}
    rows = run_on_list(model, unkept, table.to_pylist()) if model is not None else []
    types = {"text": pa.string(), "integer": pa.int64(), "float": pa.float64(), "json": pa.string()}
    types |= {"ids": pa.list_(pa.int64()), "floats": pa.list_(pa.float32())}
    return pa.table(
        {
            name: pa.array(
                (json.dumps(row[name]) if kind == "json" else row[name] for row in rows),
                types.get(kind) or pa.struct([(label, pa.float64()) for label in labels]),
            )
            for name, kind, labels in native(unkept).columns()
        }
    )


def _kept(settings: Settings, columns: Sequence[str]) -> dict[str, str]:
    kept = {name: fields[0] for name, kind, fields in native(settings).columns() if kind == "kept"}
    for field in set(kept.values()).difference(columns):
        raise ValueError(f"there is no column {field!r} to keep; the table has {list(columns)}")
    return kept


def _needed(settings: Settings, columns: Sequence[str]) -> list[str]:
    """One at least, so that a table without the right ones still has records to name."""
    read = _columns_read(settings | {"keep": []})
    return [name for name in columns if name in read] or list(columns[:1])


def run_on_table(model: BaseModel, settings: Settings, table: pa.Table) -> pa.Table:
    kept = _kept(settings, table.column_names)
    results = _results(model, settings, table.select(_needed(settings, table.column_names)))
    places = results["record"].to_numpy() - 1
    for name, field in kept.items():
        results = results.append_column(name, table[field].take(places))
    return results


def run_on_frame(model: BaseModel | None, settings: Settings, frame: pd.DataFrame) -> pd.DataFrame:
    """The results have their records' index."""
    import pandas as pd
    import pyarrow as pa

    kept = _kept(settings, list(frame.columns))
    table = pa.Table.from_pandas(frame[_needed(settings, list(frame.columns))], preserve_index=False)
    results = _results(model, settings, table)
    records = frame.iloc[results["record"].to_numpy() - 1]
    own: pd.DataFrame = results.drop_columns("record").to_pandas(types_mapper=pd.ArrowDtype).set_axis(records.index)
    return own.assign(**{name: records[field].array for name, field in kept.items()})


def run_in_memory(model: BaseModel, settings: Settings, records: Any) -> Any:
    """By their methods, so that neither pyarrow nor pandas need be there."""
    if isinstance(records, str | Mapping):
        raise TypeError("expected a list of records, not one record")
    if hasattr(records, "column_names") and hasattr(records, "append_column"):
        return run_on_table(model, settings, records)
    if hasattr(records, "iloc") and hasattr(records, "columns"):
        return run_on_frame(model, settings, records)
    if hasattr(records, "columns"):
        raise TypeError(f"expected a list, an Arrow table or a pandas DataFrame, not {type(records).__name__}")
    return run_on_list(model, settings, records.to_pylist() if hasattr(records, "to_pylist") else records)
