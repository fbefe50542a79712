"""Rows that stand on encoded values behave as rows of a list do."""

import numpy as np
import pytest
import torch

from typedtd import NonTensor, Rows, TensorDict, TypedTensorDict, ValidationError, lazy_stack
from typedtd._leaves import ObjectsNode, from_node
from typedtd._values.encoded import Encoded
from typedtd._values.strings import Strings

WORDS = ["oak", "", None, "żółw", "a\0b", "🌲"]


class Words(TypedTensorDict):
    word: NonTensor[str | None]


class Lists(Encoded):
    """Values that can be edited."""

    def __init__(self, numbers):
        self.numbers = np.asarray(numbers)

    def __len__(self):
        return len(self.numbers)

    def take(self, positions):
        return Lists(self.numbers[positions])

    def join(self, others):
        return Lists(np.concatenate([part.numbers for part in (self, *others)]))

    def decode(self):
        return [[number] for number in self.numbers.tolist()]

    def is_surely(self, declared):
        return False


def rows_of(encoded):
    return from_node(ObjectsNode(encoded, (len(encoded),)))


def encoded(words):
    """As Arrow may lay them out: 32-bit offsets that start late, and bytes under a null."""
    cells = [b"\xff" if word is None else word.encode() for word in words]
    offsets = np.cumsum([2, *map(len, cells)], dtype=np.int32)
    data = np.frombuffer(b"".join([b"\xff\xff", *cells]), np.uint8)
    return rows_of(Strings(str, data, offsets, np.array([word is None for word in words])))


def is_encoded(rows):
    return isinstance(rows._to_node().values, Encoded)


MOVES = {
    "slice": lambda r: r[1:5:2],
    "nothing": lambda r: r[:0],
    "shuffle": lambda r: r[torch.tensor([5, 2, 2, 0, 3])],
    "mask": lambda r: r[torch.arange(6) > 1],
    "transpose": lambda r: r.reshape(2, 3).permute(1, 0).reshape(6),
    "expand": lambda r: r.expand(2, 6).clone(),
    "cat": lambda r: torch.cat([r[3:], r[:0], r.clone()]),
    "stack": lambda r: torch.stack([r, r.flip(0)], 1),
    "collate": lambda r: torch.stack([r[4], r[2], r[0]]),
    "to": lambda r: r.to("cpu").clone(),
    "parse": lambda r: Words.parse({"word": r.word}),
}


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_strings_move_without_being_decoded(move, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(Strings, "pick")
        patch.delattr(Strings, "decode")
        moved = move(Words(word=encoded(WORDS), batch_size=[6]))
        moved.validate()
    assert moved.word.tolist() == move(Words(word=WORDS, batch_size=[6])).word.tolist()


def test_strings_move_inside_a_transform_and_in_compiled_code():
    record, order, seen = Words(word=encoded(WORDS), batch_size=[6]), torch.tensor([3, 0]), []
    torch.func.grad(lambda x: seen.append(record[order].word.tolist()) or x)(torch.ones(()))
    compiled = torch.compile(lambda r: r[order], fullgraph=True, backend="eager")
    assert seen[0] == compiled(record).word == ["żółw", "oak"]


def test_a_type_that_the_form_does_not_show_is_checked():
    class Sure(TypedTensorDict):
        word: NonTensor[str]

    with pytest.raises(ValidationError, match=r"None in 1 row \(2\)"):
        Sure(word=encoded(WORDS), batch_size=[6])
    assert is_encoded(Sure(word=encoded(WORDS)[3:], batch_size=[3]).word)


def test_a_write_reaches_views_and_no_copy():
    record = Words(word=encoded(WORDS), batch_size=[6])
    view, copy = record[:2], record.clone()
    record[1] = Words(word="elm", batch_size=[])
    assert view.word == ["oak", "elm"]
    assert copy.word == WORDS


def test_strings_join_other_rows():
    parts = [TensorDict({"a": rows}, [2]) for rows in (encoded(["a", "b"]), Rows([1, b"c"]))]
    assert torch.cat(parts)["a"] == ["a", "b", 1, b"c"]


def test_an_edit_of_a_decoded_value_is_kept():
    record = TensorDict({"a": rows_of(Lists([1, 2]))}, [2])
    copy, other = record.clone(), record.clone()
    assert is_encoded(copy["a"])
    record[1:]["a"][0].append(3)
    lazy_stack([other, other.clone()])["a"][0, 0].append(4)
    assert (record["a"], copy["a"]) == ([[1], [2, 3]], [[1], [2]])
    listed = TensorDict({"a": Rows([[1], [2]])}, [2])
    lazy_stack([listed, listed.clone()])["a"][0, 0].append(4)
    assert other["a"] == listed["a"]
