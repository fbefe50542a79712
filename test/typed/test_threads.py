"""Class creation and the caches, from many threads. It means most on a free-threaded Python."""

import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Generic, TypeVar

import pytest
import torch
from support import Mixed, assert_rows, ids_of, mixed, refused
from torch import Tensor

from typedtd import MetaData, TypedTensorDict, lazy_stack, stack

THREADS = 8
T = TypeVar("T")


@pytest.fixture(autouse=True)
def _switching_often():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def together(job):
    start = threading.Barrier(THREADS)

    def run(number):
        start.wait()
        return job(number)

    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(run, range(THREADS)))


def test_each_thread_declares_its_own_classes():
    def declare(number):
        for size in range(1, 8):

            class Own(TypedTensorDict):
                x: Annotated[Tensor, torch.float32, f"{number} {size}"]
                tag: MetaData[tuple[int, str]]

            assert Own.zeros([2], tag=(size, "a")).x.shape == (2, number, size)
            with refused("x: expected shape", "tag"):
                Own(x=torch.ones(2, number, size + 1), tag=("a", 1), batch_size=[2])

    together(declare)


@pytest.mark.parametrize("attempt", range(10))
def test_what_is_made_on_first_need_is_made_once(attempt):
    class Box(TypedTensorDict, Generic[T]):
        x: Annotated[Tensor, torch.float32, f"{attempt + 1}"]
        label: MetaData[T]
        inner: "Later | None" = None

    class Later(TypedTensorDict):
        y: Tensor

    def use(number):
        box = Box[int](x=torch.ones(2, attempt + 1), label=3)
        packed = box.consolidate(layout="rows")
        return type(box), type(lazy_stack([box, box])), stack([packed, packed]).layout

    [(_, _, layout)] = set(together(use))
    assert layout == "rows"


def test_threads_write_and_read_their_own_rows_of_one_record(tmp_path):
    packed = mixed(ids_of(THREADS * 20)).select("id", "wide", "inner").consolidate(layout="rows")

    def work(number):
        for at in range(number * 20, number * 20 + 20):
            packed[at] = mixed(torch.tensor(1000 + at)).select("id", "wide", "inner")
            assert packed[torch.tensor([at])].contiguous()["inner", "x"][0, 0] == 1000 + at
        ids = ids_of(3, start=number)
        pickle.loads(pickle.dumps(mixed(ids))).save(tmp_path / str(number))
        assert_rows(Mixed.load(tmp_path / str(number), verify=True), ids)

    together(work)
    assert packed["id"].equal(ids_of(THREADS * 20, start=1000))
