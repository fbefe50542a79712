"""What the syntax of a workspace tells about its records. None of its code is run."""
