"""The values that Arrow's columns give, in record files."""

import datetime as dt
import subprocess
import sys
from decimal import Decimal
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from support import refused

import typedtd
from typedtd import FileFormatError, MetaData, Rows, TensorDict
from typedtd._values.codec import decode

PARIS = ZoneInfo("Europe/Paris")
REPEATED_HOUR = dt.datetime(2023, 10, 29, 2, 30, tzinfo=PARIS)
NANOSECONDS = 1_698_543_000_000_000_001

OLDER = [
    Decimal("1.10"),
    dt.date(2024, 2, 29),
    dt.datetime(2024, 1, 1, tzinfo=dt.timezone.utc),
    np.datetime64(NANOSECONDS, "ns"),
    np.timedelta64(-1, "ns"),
    [("a", 1), ("a", None)],
]
NEWER = [
    REPEATED_HOUR,
    REPEATED_HOUR.replace(fold=1),
    REPEATED_HOUR.replace(month=3, day=26),  # which clocks skipped
    REPEATED_HOUR.replace(tzinfo=None, fold=1),
    dt.datetime.min.replace(tzinfo=ZoneInfo("UTC")),
    dt.time(2, 30, tzinfo=PARIS, fold=1),
    pd.Timestamp(NANOSECONDS),
    pd.Timestamp(NANOSECONDS, tz=PARIS),
    pd.Timestamp(NANOSECONDS, tz=dt.timezone(dt.timedelta(hours=2))),
    pd.Timestamp(NANOSECONDS, tz=dt.timezone.utc),
    pd.Timedelta(-1, "ns"),
    pd.NaT,
    pa.MonthDayNano([1, 2, 3]),
    {"at": [REPEATED_HOUR]},
]


def spelled(values):
    return [(repr(value), getattr(value, "fold", 0)) for value in values]


@pytest.mark.parametrize("wrap", [lambda value: Rows([value]), MetaData], ids=["rows", "metadata"])
def test_each_comes_back_from_the_oldest_version_that_holds_it(tmp_path, wrap):
    for version, values in ((1, OLDER), (2, NEWER)):
        for value in values:
            TensorDict({"a": wrap(value)}, [1]).save(path := tmp_path / "r")
            assert b'"typedtd.version":"%d"' % version in path.read_bytes()
            assert spelled([typedtd.load(path)[0].to_dict()["a"]]) == spelled([value])


def test_golden_file_of_version_2():
    found = typedtd.load(Path(__file__).parent / "golden/times-v2.safetensors")["a"]
    assert spelled(found) == spelled(NEWER)


def test_the_two_readings_of_a_repeated_hour_differ():
    rows = Rows([REPEATED_HOUR, REPEATED_HOUR.replace(fold=1)])
    assert torch.equal(rows == REPEATED_HOUR, torch.tensor([True, False]))


def test_the_instant_is_kept_where_the_rules_of_a_zone_differ():
    stored = {"$zoned": [{"$datetime": "2024-01-01T12:00:00+05:00"}, "Europe/Paris", 0]}
    assert repr(decode(stored, {})) == repr(dt.datetime(2024, 1, 1, 8, tzinfo=PARIS))


def test_an_unknown_zone_is_named(tmp_path):
    TensorDict({"a": Rows([REPEATED_HOUR])}, [1]).save(path := tmp_path / "r")
    path.write_bytes(path.read_bytes().replace(b"Paris", b"Pariz"))
    with refused("Europe/Pariz", "tzdata", error=FileFormatError):
        typedtd.load(path, verify=False)


def test_our_files_import_neither_pandas_nor_pyarrow(tmp_path):
    TensorDict({"a": Rows([REPEATED_HOUR, *OLDER]), "b": Rows(["b"] * 7)}, [7]).save(tmp_path / "r")
    code = (
        "import sys, typedtd; typedtd.load(sys.argv[1]).save(sys.argv[1]);"
        "assert not {'pandas', 'pyarrow'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "r"], check=True)
