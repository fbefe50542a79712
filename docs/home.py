"""An MkDocs hook that makes the README the site's first page."""

from pathlib import Path

from mkdocs.structure.files import File


def on_files(files, config):
    root = Path(__file__).parents[1]
    readme = (root / "README.md").read_text(encoding="utf-8").replace("](docs/", "](")
    files.append(File.generated(config, "index.md", content=readme))
    for name in ("LICENSE", "CHANGELOG.md"):
        files.append(File.generated(config, name, abs_src_path=str(root / name)))
    return files
