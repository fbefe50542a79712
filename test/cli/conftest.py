import sys

import pytest

from typedtd._cli import main


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty folder, as if in a new process. Gives (status, all output)."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        path = list(sys.path)
        try:
            status = main(list(map(str, arguments)))
        finally:
            sys.path[:] = path
            for name, module in list(sys.modules.items()):
                members = getattr(module, "__dict__", {})
                if str(tmp_path) in f"{members.get('__file__')}{members.get('__spec__')}":
                    del sys.modules[name]
        output = capsys.readouterr()
        assert "Traceback" not in output.out + output.err
        return status, output.out + output.err

    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return run
