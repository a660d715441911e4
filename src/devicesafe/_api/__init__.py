"""The public functions. Each resolves its options, and then delegates."""
