"""The time from saving a file to its diagnostics, through `typedtd lsp` over stdio."""

import statistics
import sys
import tempfile
import time
from pathlib import Path

from timing import machine, print_table

sys.path.insert(0, str(Path(__file__).parents[1]))

from editor import ROOT, SWITCHED_ON, Editor, write

SAVES = 11


def measure(editor, name):
    """The first run, and then the median and the slowest of the saves, in seconds."""
    start = time.perf_counter()
    editor.open(name)
    editor.diagnostics(name)
    first, saves = time.perf_counter() - start, []
    for _ in range(SAVES):
        start = time.perf_counter()
        editor.save(name, editor.texts[name] + "\n")
        editor.diagnostics(name)
        saves.append(time.perf_counter() - start)
    editor.close(name)
    return first, statistics.median(saves), max(saves)


def main():
    cases = {path.name: path.read_text() for path in sorted(ROOT.glob("test/dryrun/cases/*.py"))}
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        project = write(Path(scratch, "project"), cases | {"pyproject.toml": SWITCHED_ON})
        with Editor(project, Path(scratch, "config"), answer="Trust") as editor:
            for name, text in cases.items():
                sizes = text.count("\n"), text.count("checked\n")
                rows.append([name, *map(str, sizes), *[f"{s:.2f}" for s in measure(editor, name)]])
    print(machine(), "The first file's opening includes importing torch.", sep="\n")
    print_table(["File", "Lines", "Functions", "Open, s", "Save, s", "Slowest save, s"], rows)


if __name__ == "__main__":
    main()
