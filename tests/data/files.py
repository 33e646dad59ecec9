"""Write rows in each format, and read them back without their origins."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq

from learner.data.rows import load_rows

SUFFIXES = [".jsonl", ".json", ".csv", ".tsv", ".parquet"]


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(rows, (str, bytes)):
        path.write_bytes(rows.encode() if isinstance(rows, str) else rows)
    elif path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".jsonl":
        write(path, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
    elif path.suffix == ".json":
        write(path, json.dumps(rows, indent=2))
    else:
        with path.open("w", encoding="utf-8", newline="") as file:
            dialect = "excel-tab" if path.suffix == ".tsv" else "excel"
            writer = csv.DictWriter(file, list(rows[0]), dialect=dialect)
            writer.writeheader()
            writer.writerows(rows)
    return path


def read(source, **options):
    return [{"prompt": row.prompt, **row.columns} for row in load_rows(source, **options)]


def user(content):
    return [{"role": "user", "content": content}]
