"""Lazy stacks: records that stay apart, and may differ in their shapes and keys."""
