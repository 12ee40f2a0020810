"""LH5's encoded waveforms. `python -m tests.table.test_waveforms` writes the sample anew."""

import os
from pathlib import Path

import lgdo
import lh5
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dosna_like as dn
from dosna_like.testing._examples import assert_same, seeds

SAMPLE = Path(__file__).with_name("waveforms.lh5")
CHANNELS = ["radware", "radware_shifted", "uleb128"]


def write_waveforms(path, seed, count, length):
    """Each channel has the samples as `plain`, encoded as `wf`, and their first part encoded as `start`."""
    from lh5 import compression

    random = np.random.default_rng(seed)
    noise = random.integers(0, 1 << random.integers(0, 11, (count, 1)), (count, length))
    walks = random.integers(-9, 10, (count, length)).cumsum(axis=1) * random.integers(0, 2, (count, 1))
    samples = noise + walks + random.integers(2000, 62_000, (count, 1))
    # Sections of every width occur, but few are wide: LEGEND's encoder needs a waveform to shrink.
    steps = samples[::3, 5:9]
    steps[:] = random.integers(0, 1 << random.integers(11, 17, (len(steps), 1)), steps.shape)
    codecs = [compression.RadwareSigcompress(codec_shift=x) for x in (0, -32768)] + [
        compression.ULEB128ZigZagDiff()
    ]
    for channel, codec, shift in zip(CHANNELS, codecs, (-32768, 0, -9999), strict=True):
        plain = (samples + shift).astype("i4")

        def encoded(rows, codec=codec):
            return compression.encode(lgdo.ArrayOfEqualSizedArrays(nda=rows), codec)

        sizes = length - np.arange(count)
        data = [
            encoded(row[None, :size]).encoded_data[0].tolist() for row, size in zip(plain, sizes, strict=True)
        ]
        start = lgdo.VectorOfEncodedVectors(
            lgdo.VectorOfVectors(data, dtype="u1"), lgdo.Array(sizes), codec.asdict()
        )
        columns = {"plain": lgdo.ArrayOfEqualSizedArrays(nda=plain), "wf": encoded(plain), "start": start}
        columns["wf"].attrs["units"] = "ADC"
        lh5.write(lgdo.Table(columns), f"{channel}/raw", path)
        assert_same(lh5.read(f"{channel}/raw/wf", path).nda, plain)


def check_waveforms(path, count):
    table, rows = dn.Table.open(path, "*/raw"), np.random.default_rng(0).integers(0, 3 * count, 20)
    plain = np.concatenate([lh5.read(f"{channel}/raw/plain", path).nda for channel in CHANNELS])
    assert_same(table["wf"], plain)
    assert_same(table[rows]["wf"], plain[rows])
    assert_same(table[:0]["wf"], plain[:0])
    assert_same(dn.Table.open(path, "uleb128/raw/wf")["wf"], plain[-count:])
    assert table["start"].tolist() == [row[: len(row) - n % count] for n, row in enumerate(plain.tolist())]


def test_the_sample_that_legend_wrote():
    check_waveforms(SAMPLE, 12)


@pytest.mark.skipif("TEST_LONG" not in os.environ, reason="LEGEND's encoders take half a minute to compile")
@given(seeds, st.sampled_from([257, 385, 700]))
def test_any_waveforms_that_legend_writes(tmp_path_factory, seed, length):
    write_waveforms(path := tmp_path_factory.mktemp("raw") / "raw.lh5", seed, 30, length)
    check_waveforms(path, 30)


@pytest.mark.collective
def test_waveforms_in_cuts_exports_and_the_loader(folder):
    table = dn.Table.open(SAMPLE, "*/raw")
    plain, chosen = table["plain"], table.where("max(wf - wf[0]) > 500")
    chosen.export(folder / "out.lh5")
    back = lh5.read("table/wf", folder / "out.lh5")
    assert_same(back.nda, plain[(plain - plain[:, :1]).max(axis=1) > 500])
    assert back.attrs["units"] == "ADC" and "codec" not in back.attrs and 0 < len(chosen) < len(table)
    for batch in dn.Loader(table, 8, shuffle=True):
        assert_same(batch["wf"], plain[batch.index])


@pytest.mark.parametrize("codec", ["radware_sigcompress", "uleb128_zigzag_diff", "other"])
@pytest.mark.parametrize("size", [50, 10**15])
def test_waveforms_that_do_not_decode_raise_when_they_are_read(tmp_path, codec, size):
    encoded = lgdo.VectorOfVectors([[255] * 60, [0, 50, 0, 50, 0, 9, 0, 0] + [128] * 50], dtype="u1")
    samples = lgdo.ArrayOfEncodedEqualSizedArrays(encoded, size, attrs={"codec": codec})
    lh5.write(lgdo.Table({"wave": samples, "id": lgdo.Array(np.arange(2))}), "raw", tmp_path / "a.lh5")
    table = dn.Table.open(tmp_path / "a.lh5", "raw")
    assert table.where("id > 0")["id"].tolist() == [1]
    for row in range(2):
        with pytest.raises(
            (ValueError, dn.CorruptDataError), match=r"'wave' of .*a\.lh5.* (damaged|'other')"
        ):
            table[row]


if __name__ == "__main__":
    SAMPLE.unlink(missing_ok=True)
    write_waveforms(SAMPLE, 0, 12, 257)
