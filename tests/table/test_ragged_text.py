"""Ragged text keeps its kind, although its first rows hold no value that shows it."""

import numpy as np
import pytest

import dosna_like as dn

pa = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")


@pytest.mark.parametrize("word", ["é", b"\xff"])
@pytest.mark.parametrize("cut", [300, 1], ids=["no value in a part", "a late value"])
def test_rows_that_start_empty(tmp_path, word, cut):
    rows = [[]] * 300 + [[word], [], [word, word]]
    whole = pa.table({"n": np.arange(303), "words": rows})
    for number, part in enumerate([whole[:cut], whole[cut:]]):
        parquet.write_table(part, tmp_path / f"{number}.parquet", row_group_size=100)
    files = dn.Table.open(str(tmp_path / "?.parquet"))
    given = dn.Table(files.read())
    for table in files, dn.Table.concat([given[:cut], files[cut:]]):
        table.export(tmp_path / "out.parquet", overwrite=True)
        assert parquet.read_table(tmp_path / "out.parquet")["words"].to_pylist() == rows
        for each in table, table.sort("n"), table.group_by("n").agg(words="first(words)"):
            assert each["words"].tolist() == rows
    other = dn.Table({"n": [0], "words": dn.Ragged(np.array([b"a" if word == "é" else "a"], object), [0, 1])})
    with pytest.raises(ValueError, match=r"var \* (str|bytes) in table 1"):
        dn.Table.concat([given, other])["words"]
