"""What a dry run keeps users' code from doing, tried on this test's own files and socket."""

import socket
import sys

import pytest

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it asks the Linux kernel")


def test_files_outside_the_scratch_folder_are_left_alone(dry, tmp_path):
    kept = tmp_path / "kept"
    kept.write_text("mine")
    found = dry(f"""
        import os, shutil
        @checked
        def overwrites(): open({str(kept)!r}, "w")
        @checked
        def removes(): os.remove({str(kept)!r})
        @checked
        def moves(): shutil.move({str(kept)!r}, "here")
        @checked
        def makes(): os.makedirs({str(tmp_path / "runs")!r})
        @checked
        def links():
            os.symlink({str(kept)!r}, "link")
            open("link", "a").write("more")
    """)
    for outcome in found.values():
        assert outcome.startswith("skipped: it tries to write to")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["code.py", "kept"]
    assert kept.read_text() == "mine"


@on_linux
def test_writes_from_native_code_are_refused(dry, tmp_path):
    kept = tmp_path / "kept"
    kept.write_text("mine")
    found = dry(f"""
        import h5py, pyarrow
        @checked
        def of_torch(x: Rows): torch.save(x, {str(kept)!r})
        @checked
        def of_arrow(): pyarrow.OSFile({str(kept)!r}, "w")
        @checked
        def of_hdf5(): h5py.File({str(kept)!r}, "w")
    """)
    assert [outcome[:7] for outcome in found.values()] == ["skipped"] * 3, found
    assert kept.read_text() == "mine"


@on_linux
def test_the_scratch_folder_takes_writes(dry):
    from typedtd._dryrun.linux import landlock_version

    found = dry("""
        import os, shutil, tempfile, threading
        @checked
        def saves(x: Rows):
            os.makedirs("runs/one")
            torch.save(x, "runs/one/x.pt")
            shutil.rmtree("runs")
            print("lost", tempfile.NamedTemporaryFile().name)
        @checked
        def threads(x: Rows):
            thread = threading.Thread(target=x.sum)
            thread.start()
            thread.join()
    """)
    assert found["threads"] == "passed"
    assert found["saves"][:7] == ("passed" if landlock_version() else "skipped")


def test_sockets_and_processes_are_refused(dry, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        found = dry(f"""
            import socket, subprocess, sys
            @checked
            def connects(): socket.create_connection({server.getsockname()})
            @checked
            def starts(): subprocess.run([sys.executable, "-c", "pass"])
        """)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert found["connects"].startswith("skipped: it tries to use a socket")
    assert found["starts"].startswith("skipped: it tries to start a process")


@on_linux
def test_sockets_and_processes_from_native_code_are_refused(dry):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        found = dry(f"""
            import ctypes, socket, struct
            libc = ctypes.CDLL(None)
            @checked
            def connects():
                port = socket.htons({server.getsockname()[1]})
                address = struct.pack("HH4B8x", socket.AF_INET, port, 127, 0, 0, 1)
                assert libc.connect(libc.socket(socket.AF_INET, 1, 0), address, 16) == -1
            @checked
            def starts(): assert libc.system(b"true") != 0
        """)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert found == {"connects": "passed", "starts": "passed"}


def test_the_run_goes_on_after_a_crash_and_a_hang(dry):
    found = dry(
        """
        import os, time
        @checked
        def crashes(): os.abort()
        @checked
        def hangs(): time.sleep(600)
        @checked
        def leaves(): os._exit(3)
        @checked
        def last(x: Rows): return x
        """,
        seconds=3,
    )
    assert found["crashes"].startswith("error: `crashes` crashed its process")
    assert found["hangs"] == "error: `hangs` did not finish in 3 seconds"
    assert found["leaves"] == "error: `leaves` ended its process with the status 3"
    assert found["last"] == "passed"


def test_a_hang_while_loading_is_placed(dry):
    found = dry("import time\nX = time.sleep(600)\n@checked\ndef f(): return X", seconds=0.5)
    assert found["f"] == "skipped: its file could not be loaded"
    assert (dry.report.outcomes[0].line, found[""][:23]) == (10, "error: loading the file")


@on_linux
def test_memory_is_limited(dry):
    found = dry("@checked\ndef f(): return torch.ones(2**28)", megabytes=256)
    assert found["f"].startswith("error: it needs more memory than a dry run allows")
