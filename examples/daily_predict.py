"""Predicts clicks with the model that daily.py has trained, without Paceline and without PyTorch.

python examples/daily_predict.py runs/daily.safetensors runs/days/1/test.parquet
"""

import argparse

import numpy as np
import pyarrow.parquet as pq
import xxhash
from safetensors.numpy import load_file

FIELDS = ("user", "item", "site", "city")


def ids_of(table):
    """As `paceline.hash_ids`, plus each field's number."""
    hashes = [[xxhash.xxh3_64_intdigest((text or "").encode()) for text in table[name].to_pylist()] for name in FIELDS]
    return np.array(hashes, np.uint64).view(np.int64).T + np.arange(len(FIELDS))


def look_up(weights, table, ids):
    """An id without a row reads as zeros."""
    known, rows = weights[f"{table}.weight.ids"], weights[f"{table}.weight.rows"]
    at = np.searchsorted(known, ids)
    has_row = at < np.searchsorted(known, ids, side="right")
    found = np.zeros((*ids.shape, rows.shape[1]), np.float32)
    found[has_row] = rows[at[has_row]]
    return found


def chances(weights, ids):
    deep = look_up(weights, "deep", ids).reshape(len(ids), -1)
    hidden = np.maximum(deep @ weights["hidden.weight"].T + weights["hidden.bias"], 0)
    logits = look_up(weights, "wide", ids).sum(1) + hidden @ weights["out.weight"].T + weights["out.bias"]
    return 1 / (1 + np.exp(-logits[:, 0]))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="from `paceline export --sparse`")
    parser.add_argument("data", help="a Parquet file")
    arguments = parser.parse_args()
    for chance in chances(load_file(arguments.model), ids_of(pq.read_table(arguments.data))):
        print(f"{chance:.6f}")


if __name__ == "__main__":
    main()
