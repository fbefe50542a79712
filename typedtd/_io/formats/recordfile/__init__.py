"""Record files: safetensors files with a record's structure and checksums in their header."""
