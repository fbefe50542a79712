"""Arrow columns to a record's fields, and back. Importing these modules imports pyarrow."""
