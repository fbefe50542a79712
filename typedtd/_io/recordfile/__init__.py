"""Our own file: safetensors, with a record's tree and checksums in its header."""
