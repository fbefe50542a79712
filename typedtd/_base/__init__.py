"""What everything stands on: errors, keys, dtypes, shapes and torch's private parts."""
