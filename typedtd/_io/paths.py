"""What may be given as a path, and what a file's name says of its format."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TypeAlias

FilePath: TypeAlias = str | os.PathLike[str]
"""A path, as a string or a path object."""

BY_SUFFIX = {
    ".safetensors": "safetensors",
    ".npz": "npz",
    ".pt": "pt",
    ".pth": "pt",
    ".json": "json",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
}
"""The formats that are read."""

_HDF5 = (".h5", ".hdf5", ".hdf", ".he5")
_OTHERS = """
    7z br bz2 gz gzip lz lz4 lzma rar snappy sz tar tbz2 tgz txz xz z zip zst zstd
    arrows avro bson cbor db duckdb ipc lance lmdb mds msgpack orc parq pb pq proto sql sqlite
    sqlite3 tfrecord tfrecords
    cloudpickle dill joblib npy p pickle pkl
    arff dta fits mat mtx nc nc4 rda rdata rds sas7bdat sav zarr
    ggml gguf keras onnx pt2 tflite torch
    geojson htm html ini ipynb json5 jsonc md psv py tab tex text toml txt xml yaml yml
    doc docx ods pdf xls xlsb xlsm xlsx
    avi bmp flac gif jpeg jpg mkv mov mp3 mp4 ogg png svg tif tiff wav webm webp
"""
_NAMED = {f".{name}": name for name in _OTHERS.split()} | dict.fromkeys(_HDF5, "hdf5") | BY_SUFFIX

# One letter is a drive. pathlib makes one slash of the two, and fsspec chains schemes with "::".
_URL = re.compile(r"([A-Za-z][\w+.-]+(?:::[\w+.-]+)*:)([/\\]{1,2})")


def local(path: FilePath) -> str:
    """A path as a string. A URL would be taken for a folder with a colon in its name."""
    text = os.fspath(path)
    if (url := _URL.match(text)) and (len(url[2]) == 2 or not Path(url[1]).is_dir()):
        raise ValueError(
            f"{url[1]}//... is a URL, and only local files are read and written. "
            "Give a local path, and copy the file yourself"
        )
    return text


def named_format(path: FilePath) -> str | None:
    """The format that a name promises, if any. That of `a.csv.part` is in its middle."""
    suffixes = Path(local(path)).name.lower().split(".")[1:]
    if suffixes and (last := _NAMED.get(f".{suffixes[-1]}")):
        return last
    return BY_SUFFIX.get(f".{suffixes[-2]}") if len(suffixes) > 1 else None


def check_name(path: FilePath, kind: str) -> None:
    """Refuse to write a format under the name of another."""
    named = named_format(path)
    if named is None or named == kind:
        return
    written = " ".join([suffix for suffix, other in BY_SUFFIX.items() if other != "pt"])
    remedy = {
        "hdf5": "Call to_h5()",
        "pt": "Name it .safetensors, or call torch.save()",
    }.get(named, f"save() writes {written}")
    raise ValueError(
        f"{path}: its name says {named}, and this call does not write this format. {remedy}"
    )
