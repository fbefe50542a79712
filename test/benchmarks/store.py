"""A store on a local redis-server, against tensordict's and against bytes moved by hand."""

import statistics
import sys
import tempfile
from pathlib import Path

import tensordict
import torch
from storage import Wide
from timing import interleaved, machine, print_table, ratio

sys.path.append(str(Path(__file__).parents[1]))
from servers import Server

ROWS = 200_000

if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    record = Wide.rand([ROWS])
    peer = tensordict.TensorDict(record.to_dict(), [ROWS])
    with tempfile.TemporaryDirectory() as folder, Server(folder) as server:
        client = server.client()
        ours = record.to_store("ours", server.url)
        stored = client.memory_usage("typedtd:ours", samples=0) / ROWS
        theirs = peer.to_store(host="127.0.0.1", port=server.port)
        row, their_row = record[0].clone(), peer[0].clone()
        width = row.bytes()
        for start in range(0, ROWS, 10_000):
            client.hset("bare", mapping=dict.fromkeys(range(start, start + 10_000), bytes(width)))
        draw = "torch.randint(ROWS, (256,))"
        cases = {
            "Read 256 random rows": [
                f"ours[{draw}]",
                f"theirs[{draw}]",
                f"b''.join(client.hmget('bare', {draw}.tolist()))",
            ],
            "Write a row": [
                "ours[7] = row",
                "theirs[7] = their_row",
                "client.hset('bare', 7, bytes(width))",
            ],
        }
        table = []
        for name, statements in cases.items():
            times = interleaved(statements, globals(), 51)
            medians = [f"{statistics.median(each):,.0f}" for each in times]
            table.append([name, *medians, f"{ratio(times[1], times[0]):.1f}x"])
        theirs.close()
    print(machine())
    print(f"A row of {width} bytes takes {stored:.0f} on the server")
    print_table(["", "typedtd µs", "tensordict µs", "Bare bytes µs", "Speed-up"], table)
