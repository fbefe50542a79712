"""An MkDocs hook that makes the README the site's first page."""

import functools
from pathlib import Path

import griffe
from mkdocs.structure.files import File

# griffe would put a record's many bases in order again for each member, which takes a minute.
griffe.Class.mro = functools.cache(griffe.Class.mro)


def on_files(files, config):
    root = Path(__file__).parents[1]
    readme = (root / "README.md").read_text(encoding="utf-8").replace("](docs/", "](")
    files.append(File.generated(config, "index.md", content=readme))
    for name in ("LICENSE", "CHANGELOG.md"):
        files.append(File.generated(config, name, abs_src_path=str(root / name)))
    return files
