"""What an owner of a Mac or a GPU runs: `scripts/hardware`."""
