"""`run.py LIBRARY PROGRAM FILE` saves what each case of a program gives with a library, as JSON."""

import importlib
import json
import sys
from pathlib import Path

import torch


def refuse_the_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname"):
        raise OSError("tests reach no network")


sys.addaudithook(refuse_the_network)
library, program, file = sys.argv[1:]
if library == "typedtd":
    from typedtd.interop import alias_tensordict

    alias_tensordict()
assert importlib.import_module("tensordict").TensorDict.__module__.startswith(library)

torch.set_num_threads(1)
results = {}
for name, case in importlib.import_module(program).cases().items():
    torch.manual_seed(0)
    results[name] = case()
Path(file).write_text(json.dumps(results))
