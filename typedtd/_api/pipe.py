"""The public class of a UCXX pipe."""

from __future__ import annotations

from .._distributed.pipe import Pipe
from .collection import TensorCollection


class TensorDictPipe(Pipe[TensorCollection]):
    """One end of a UCXX connection that carries records, both ways.

    Args:
        endpoint: A connected `ucxx.Endpoint`, which the pipe then owns.
        consolidated: Has no effect: a record always travels as one buffer.
        listener: Closed with the pipe.
        max_bytes: The largest message to accept.
        reuse_buffer: Receive each message into the memory of the last one of its layout. That
            saves an allocation, and overwrites the record that was received before.
    """
