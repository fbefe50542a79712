"""The table of file formats. To add one, write a module with a `Format`, and give it a row."""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING, NamedTuple

from ..._base.errors import FileFormatError
from ..paths import CODECS, FileList, FilePath, has_wildcard, place, resolve
from ..remote import Remote
from ..remote.pinned import Pinned

if TYPE_CHECKING:
    from ..format import Format


class FormatRow(NamedTuple):
    """Where a format's code is, and which files are its own."""

    home: str
    """`module:Class`, imported on first use."""
    suffixes: tuple[str, ...] = ()
    """A format without any is one of directories, which its `detect` tells."""
    instead: str = ""
    """What to do, if `save` does not write it."""
    is_text: bool = False
    """Whether a suffix of compression may follow its own."""
    reads_urls: bool = False
    """Whether it reads a `Remote` itself. Any other is given a local copy."""


FORMATS = {
    "safetensors": FormatRow(".recordfile.format:Safetensors", (".safetensors",), reads_urls=True),
    "npz": FormatRow(".arrays:Npz", (".npz",)),
    "pt": FormatRow(".arrays:Pt", (".pt", ".pth"), "Name it .safetensors, or call torch.save()"),
    "json": FormatRow(".json:Json", (".json",), is_text=True),
    "jsonl": FormatRow(".json:JsonLines", (".jsonl", ".ndjson"), is_text=True),
    "csv": FormatRow(".csv.format:Csv", (".csv",), is_text=True),
    "tsv": FormatRow(".csv.format:Tsv", (".tsv",), is_text=True),
    "parquet": FormatRow(".arrow:Parquet", (".parquet",), reads_urls=True),
    "arrow": FormatRow(".arrow:Arrow", (".arrow", ".feather"), reads_urls=True),
    "hdf5": FormatRow(".hdf5.format:Hdf5", (".h5", ".hdf5", ".hdf", ".he5"), reads_urls=True),
    "dataset": FormatRow(".datasets.format:DatasetDirectory", reads_urls=True),
    "tensordict": FormatRow(".tensordict_dirs.format:TensorDictDirectory"),
    "tdz": FormatRow(".tensordict_dirs.format:TensorDictArchive", (".tdz",)),
    "many": FormatRow(".many.format:ManyFiles", reads_urls=True),
}
OWN = "safetensors"
"""The format of a record file, which may have any name that promises no other."""

_STRANGERS = frozenset(
    """
    7z br bz2 gz gzip lz lz4 lzma rar snappy sz tar tbz2 tgz txz xz z zip zst zstd
    arrows avro bson cbor db duckdb ipc lance lmdb mds msgpack orc parq pb pq proto sql sqlite
    sqlite3 tfrecord tfrecords
    cloudpickle dill joblib npy p pickle pkl
    arff dta fits mat mtx nc nc4 rda rdata rds sas7bdat sav zarr
    ggml gguf keras onnx pt2 tflite torch
    geojson htm html ini ipynb json5 jsonc md psv py tab tex text toml txt xml yaml yml
    doc docx ods pdf xls xlsb xlsm xlsx
    avi bmp flac gif jpeg jpg mkv mov mp3 mp4 ogg png svg tif tiff wav webm webp
    """.split()  # noqa: SIM905
)
"""The suffixes of formats that we neither read nor write."""
_COMPRESSED = tuple(CODECS)

_made: dict[str, Format] = {}


def named(name: str) -> Format:
    """The format of a row."""
    if name not in _made:
        module, _, cls = FORMATS[name].home.partition(":")
        _made[name] = getattr(importlib.import_module(module, __name__), cls)(name)
    return _made[name]


def suffixes(*, saved: bool = False) -> str:
    """For people: those of the formats that are read and converted to, or that `save` writes."""
    rows = [row for row in FORMATS.values() if not (saved and row.instead)]
    plain = " ".join([suffix for row in rows for suffix in row.suffixes])
    return f"{plain} (text also with {' or '.join(CODECS)})"


def by_suffix(path: FilePath) -> Format | None:
    """The format that a name ends in."""
    name = row_of(path)
    return named(name) if name else None


def for_saving(path: FilePath) -> Format:
    """The format that `save` writes under a name."""
    name = row_of(path)
    if name is None or FORMATS[name].instead:
        check_name(path, name := OWN)
    return named(name)


def format_of(path: FilePath) -> Format:
    """A file's format, by its suffix unless it is a record file.

    What is of none is taken for a record file, whose reader explains what is wrong with it.
    """
    if isinstance(path, FileList):
        return named("many")
    path = resolve(path)
    return reaching(_name_of(path if isinstance(path, str) else Pinned(path)), path)


def reaching(name: str, path: FilePath) -> Format:
    """The format of a row, in a form that can read a path."""
    if FORMATS[name].reads_urls or not isinstance(path, Remote):
        return named(name)
    from ..fetching import Fetching

    return Fetching(named(name))


def is_many(path: FilePath) -> bool:
    """Whether it is a list, a folder or a pattern."""
    if isinstance(path, FileList):
        return True
    return (found := place(path)).is_dir() or (has_wildcard(found) and not found.exists())


def _name_of(path: str | Remote) -> str:
    # pathlib would take a tenth of a small load.
    if os.path.isdir(path) if isinstance(path, str) else path.is_dir():  # noqa: PTH112
        names = (name for name, row in FORMATS.items() if not row.suffixes)
        return next((name for name in names if named(name).detect(path)), OWN)
    if has_wildcard(path) and not place(path).exists():
        return "many"
    if (row := row_of(path)) == OWN or not place(path).is_file():
        return OWN
    if row is None and not named(OWN).detect(path) and named("tdz").detect(path):
        return "tdz"
    if promised_by(path) is None or named(OWN).detect(path):
        return OWN
    if row:
        return row
    raise FileFormatError(f"{path}: this format is not read. Those that are: {suffixes()}")


def means_directory(path: FilePath, *, by_default: bool) -> bool:
    """Whether to save in a directory. `by_default` decides for a new name that says no format."""
    if row_of(path) is not None and not ends_in_slash(path):
        return False  # if one is there, the writer of that format explains
    if place(path).is_dir():
        return row_of(path) is None
    if ends_in_slash(path):
        return True
    return by_default and promised_by(path) is None and not place(path).exists()


def ends_in_slash(path: FilePath) -> bool:
    """Whether a name is written as that of a directory."""
    return _text_of(path).endswith(("/", os.sep))


def check_name(path: FilePath, name: str) -> None:
    """Refuse to write a format under the name of another."""
    promised = promised_by(path)
    if promised is not None and promised != name:
        instead = FORMATS[promised].instead if promised in FORMATS else ""
        raise ValueError(
            f"{path}: its name says {promised}, and this call does not write this format. "
            + (instead or f"save() writes {suffixes(saved=True)}")
        )


def _text_of(path: FilePath) -> str:
    return found if isinstance(found := resolve(path), str) else found.path


def row_of(path: FilePath) -> str | None:
    """The name of the format that a file's name ends in."""
    text = _text_of(path).lower().rstrip("/")
    inner = text.rpartition(".")[0] if text.endswith(_COMPRESSED) else text
    for name, row in FORMATS.items():
        if (inner if row.is_text else text).endswith(row.suffixes):
            return name
    return None


def promised_by(path: FilePath) -> str | None:
    """The format that a name promises, if any. That of `a.csv.part` is in its middle."""
    if name := row_of(path):
        return name
    stem, dot, last = place(path).name.lower().rpartition(".")
    if dot and last in _STRANGERS:
        return last
    return row_of(f"./{stem}")
