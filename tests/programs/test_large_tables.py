"""Tables that are four times as large as a rank's memory."""

import os

import numpy as np
import pytest

import dosna_like as dn
from tests.support import run

pa, pq = map(pytest.importorskip, ("pyarrow", "pyarrow.parquet"))

WATCH = """
    import threading
    import pyarrow as pa, pyarrow.parquet as pq

    def used():
        words = open("/proc/self/status").read().split()
        return sum(int(words[words.index(name) + 1]) << 10 for name in ("RssAnon:", "RssShmem:"))

    def watch():
        while True:
            peaks.append(used())
            time.sleep(0.002)
"""
CODE = """
    def rows_of(first, count):
        rows = np.arange(first, first + count)
        lengths = np.where(rows % 50 == 0, 300, 0)  # Sorting by them gathers the large rows.
        hits = dn.Ragged(rows.repeat(lengths), np.append(0, lengths.cumsum()))
        keys = np.where(rows % 5, -1, rows * 7919 % 1_000_003)
        return dn.Table({"row": rows, "key": keys, "hits": hits, "wf": rows[:, None].repeat(7, 1)})

    def calls(name, count):
        table = dn.Table.open(name)
        found = table.sort(["count(hits)", "key"])
        found.export("sorted.lh5", overwrite=True)
        assert found[:1]["row"] == 1 and len(found) == count and found[-1:]["hits"].lengths == 300
        yield "sort"
        found = table.group_by("row // 2").agg(n="count()", hits="list(hits)", wf="first(wf)")
        assert len(found) == count // 2 and found[25]["hits"].tolist() == [[50] * 300, []]
        yield "group_by"
        found = table.merge(table[["row", "key"]], "row")
        found.export("merged.parquet", overwrite=True)
        assert len(found) == count and found[-1]["wf"][0] == count - 1 and found[-1]["key_y"] == -1
        yield "merge"
        pairs = table[: int((MEMORY / 6) ** 0.5) // 4 * 5][["key", "row"]]  # Four in five have one key.
        found = pairs[:count // 50].merge(pairs, "key")
        assert count < 50 * len(pairs) or len(found) == (len(pairs) * 4 // 5) ** 2 + len(pairs) // 5
        yield "merge of one key"

    sizes = {"small.parquet": 5000, "large.parquet": int(4.2 * MEMORY / 128) // 5000 * 5000}
    for name, count in sizes.items() if dn.mpi_is_root() else ():
        with pq.ParquetWriter(name, rows_of(0, 1).to_arrow().schema, compression="none") as writer:
            for first in range(0, count, 5000):
                writer.write_table(rows_of(first, 5000).to_arrow())
    dn.mpi_barrier()
    list(calls("small.parquet", 5000))  # It loads the libraries.
    peaks, before = [], used()
    threading.Thread(target=watch, daemon=True).start()
    for call in calls("large.parquet", sizes["large.parquet"]):
        dn.pprint(f"{call} took {max(peaks) - before >> 20} MiB")
        assert max(peaks) - before < MEMORY, call
        peaks.clear()
"""


def test_sort_group_by_merge_and_export_keep_within_memory(tmp_path):
    """Allocators keep some tens of MiB that were freed, so the quick form of this test tells them not to."""
    is_long = "TEST_LONG" in os.environ
    memory, ranks = (128 << 20, 2) if is_long else (16 << 20, None)
    environment = {"DOSNA_LIKE_MEMORY": str(memory), "DOSNA_LIKE_SCRATCH": str(tmp_path)}
    environment |= (
        {} if is_long else {"ARROW_DEFAULT_MEMORY_POOL": "system", "MALLOC_MMAP_THRESHOLD_": "65536"}
    )
    print(run(WATCH + CODE.replace("MEMORY", str(memory)), ranks, environment, cwd=tmp_path).stdout)
    assert not list(tmp_path.glob(".*"))


def test_large_row_groups_keep_within_memory_with_the_usual_allocators(tmp_path):
    rows = np.random.default_rng(0).permutation(1 << 20)
    table = pa.table({"key": rows, "half": rows / 2, "text": pa.array(["a", "detector"]).take(rows % 2)})
    pq.write_table(table, tmp_path / "large.parquet")
    pq.write_table(table[:1000], tmp_path / "small.parquet")
    code = """
    dn.Table.open("small.parquet").sort("key")  # It loads the libraries.
    peaks, before = [], used()
    threading.Thread(target=watch, daemon=True).start()
    found = (table := dn.Table.open("large.parquet")).sort("key")
    assert max(peaks) - before < 48 << 20, max(peaks) - before >> 20
    assert (found["half"] == np.arange(len(table)) / 2).all() and found[-1]["text"] == "detector"
    try:
        table.group_by("key").agg(n="count()")
    except MemoryError as error:
        print(error)
    """
    environment = {"DOSNA_LIKE_MEMORY": "48MiB", "DOSNA_LIKE_SCRATCH": str(tmp_path)}
    assert "smaller chunks or row groups" in run(WATCH + code, None, environment, cwd=tmp_path).stdout


def test_parts_of_a_row_group_that_is_too_large_to_hold(tmp_path, monkeypatch):
    rows = np.arange(200_000)
    numbers, kinds = pa.array(rows, mask=rows % 7 == 0), pa.array(["x", "yz"]).take(rows % 2)
    columns = {
        "number": numbers,
        "list": pa.ListArray.from_arrays(np.append(rows // 2 * 2, len(rows)).astype("i4"), numbers),
        "struct": pa.StructArray.from_arrays([numbers, kinds], ["a", "b"]),
        "kind": kinds.dictionary_encode(),
    }
    pq.write_table(pa.table(columns), tmp_path / "t.parquet", row_group_size=120_000)
    table = dn.Table.open(tmp_path / "t.parquet")
    expected = table.to_arrow()
    monkeypatch.setenv("DOSNA_LIKE_MEMORY", "16MiB")
    for part in (slice(1), slice(32_768, 65_536), slice(70_001, 160_000), slice(199_999, None)):
        assert table[part].to_arrow().equals(expected[part])
