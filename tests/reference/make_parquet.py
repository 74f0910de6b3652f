"""Writes the Parquet files with awkward values. It needs pyarrow.

make_parquet.py FOLDER
"""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq


def long_list(values: pa.Array, short_rows: int) -> pa.Array:
    """Some rows of two values, and then one with all the rest."""
    return pa.ListArray.from_arrays([*range(0, 2 * short_rows + 1, 2), len(values)], values)


def main() -> None:
    folder = Path(sys.argv[1])
    folder.mkdir(exist_ok=True)
    ones = pa.array(np.ones(100_000_000, np.int8))
    one_string = pa.DictionaryArray.from_arrays(np.zeros(4096, np.int32), ["a" * (1 << 19)])
    tables = {
        "long-list": {"input_ids": long_list(ones, 0)},
        "long-list-among-short": {"input_ids": long_list(ones, 1000)},
        "repeated-string": {"text": ["a"], "tags": long_list(one_string, 0)},
        "odd-columns": {
            "prompt": [b"Caf\xc3\xa9?"],
            "completion": pa.array([0.1], pa.float32()),
            "picture": [b"\xff\xd8"],
            "time": pa.array([2**62], pa.timestamp("ms")),
            "exact_time": pa.array([-(2**63) + 1], pa.timestamp("us")),
            "day": pa.array([2**31 - 1], pa.date32()),
            "hour": pa.array([-5], pa.time32("ms")),
        },
    }
    for name, columns in tables.items():
        path = folder / f"{name}.parquet"
        pq.write_table(pa.table(columns), path, compression="zstd", store_schema=False)


if __name__ == "__main__":
    main()
