"""The training program runs under torchrun, and learns."""

import os
import re
import subprocess
import sys

from servers import free_port
from support import ROOT


def test_two_ranks_train_on_a_sharded_dataset(tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    command += ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    command += [ROOT / "docs" / "examples" / "ddp.py", tmp_path / "steps"]
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    output = subprocess.check_output(command, env=variables, text=True, timeout=120)
    epochs = re.findall(r"(\d+) rows, loss ([\d.]+), accuracy ([\d.]+)", output)
    assert [rows for rows, _, _ in epochs] == ["2048"] * 3
    assert float(epochs[-1][1]) < float(epochs[0][1]) / 2 and float(epochs[-1][2]) > 0.95
