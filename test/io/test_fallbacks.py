"""File systems that cannot lock a file, or reserve room for one."""

import errno
import gc
import os

import pytest
import torch
from harm import flip

import typedtd
from typedtd import TensorDict
from typedtd._io.atomic import replacing


def failing(code):
    def fail(*arguments):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.fixture
def without_locks(monkeypatch):
    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", failing(errno.ENOLCK))


def test_overlapping_saves_do_not_mix(tmp_path, without_locks):
    with replacing(path := tmp_path / "r") as first:
        first.write(b"AAAA")
        first.flush()
        with replacing(path) as second:
            second.write(b"BB")
        assert path.read_bytes() == b"BB"
        first.write(b"AAAA")
    assert path.read_bytes() == b"A" * 8
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", ["r.safetensors", "directory"])
def test_a_map_closes_its_file_by_its_count_alone(name, tmp_path, without_locks):
    with TensorDict(a=torch.zeros(2), batch_size=[2]).memmap(path := tmp_path / name) as mapped:
        mapped["a"][0] = 1
        with typedtd.load_memmap(path):
            pass
        mapped["a"][1] = 2
        assert typedtd.load(path)["a"].tolist() == [1, 2]
    assert typedtd.load(path)["a"].tolist() == [1, 2]
    if path.is_dir():  # which is open for as long as a map of it lives
        del mapped
        gc.collect()
    flip(path / "a.memmap" if path.is_dir() else path)
    with pytest.raises(typedtd.FileFormatError, match="fails its checksum"):
        typedtd.load(path)


@pytest.mark.skipif(not hasattr(os, "posix_fallocate"), reason="the system reserves no room")
def test_room_is_reserved_only_where_it_can_be(tmp_path, monkeypatch):
    record = TensorDict(a=torch.ones(2), batch_size=[2])
    monkeypatch.setattr(os, "posix_fallocate", failing(errno.EOPNOTSUPP))
    assert record.memmap_like(tmp_path / "r")["a"].tolist() == [0, 0]
    monkeypatch.setattr(os, "posix_fallocate", failing(errno.ENOSPC))
    with pytest.raises(OSError, match="No space"):
        record.memmap_like(tmp_path / "s")
