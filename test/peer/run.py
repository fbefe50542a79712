"""Run tensordict's own tests under `alias_tensordict()`, and count the passes.

    python test/peer/run.py CLONE [--peer] [pytest's arguments]

CLONE is a checkout of pytorch/tensordict. `--peer` runs the installed tensordict instead.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent

# All but the tests of compilation, which take hours, and those that start processes or servers.
FILES = """
    memmap/test_h5.py memmap/test_memmap.py memmap/test_td_memmap_split.py nn/test_functorch.py
    nn/test_nn.py tensorclass tensordict/test_errors.py tensordict/test_generic.py
    tensordict/test_lazy.py tensordict/test_methods.py tensordict/test_misc.py
    tensordict/test_nameddims.py tensordict/test_nontensor.py tensordict/test_repr.py
    tensordict/test_tabular.py
""".split()  # noqa: SIM905
# The first three would dial a fixed port, and the last can hang in either library.
LEFT_OUT = "redis or TensorDictStore or PreallocationWorkflow or test_copy_onto"

# Most tests run on each record that one file builds. For both libraries, that file is made to build
# them without the legacy switch and within their annotations, or each would hide hundreds of tests.
FIXTURES = "_utils_internal.py"
EDITS = {
    r" *@set_lazy_legacy\(True\)\n": "",
    r"return \S*stack\w*\((\[(_td|td1).*\], \d)\)": r"return LazyStackedTensorDict.lazy_stack(\1)",
    r'(?m)^    ([yz]): "?(MyClass|str)"?$': r'    \1: "\2 | None"',
    r"(?m)^ *(device=td\.device|names=td\.names if .*),\n": "",
}


def edit(path):
    text = path.read_text()
    for pattern, replacement in EDITS.items():
        text = re.sub(pattern, replacement, text)
    path.write_text(text)


def main(clone, *arguments):
    plugins = [] if "--peer" in arguments else ["-p", "aliased"]
    options = [argument for argument in arguments if argument != "--peer"]
    with tempfile.TemporaryDirectory() as work:
        tests = shutil.copytree(Path(clone, "test"), Path(work, "test"))
        edit(tests / FIXTURES)
        paths = os.pathsep.join(map(str, [HERE.parents[1], HERE, tests]))
        command = [sys.executable, "-m", "pytest", *FILES, *plugins, "-k", f"not ({LEFT_OUT})"]
        command += ["-q", "--tb=no", "-rN", "-Wignore", "--continue-on-collection-errors"]
        environment = {**os.environ, "PYTHONPATH": paths, "TMPDIR": work, "OMP_NUM_THREADS": "1"}
        subprocess.run([*command, *options], cwd=tests, env=environment, check=False)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
