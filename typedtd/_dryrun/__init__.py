"""Calling the functions that are marked `@checked` on made-up arguments, in a confined process.

The parent's side (`marks`, `results`, `supervisor`) imports neither torch nor users' code.
"""

from .marks import marked_functions
from .results import Job, Local, Outcome, Report
from .supervisor import dry_run, warm_up

__all__ = ["Job", "Local", "Outcome", "Report", "dry_run", "marked_functions", "warm_up"]
