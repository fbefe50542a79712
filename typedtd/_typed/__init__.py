"""What makes a typed record class: its builder, its generated code and its migrations."""
