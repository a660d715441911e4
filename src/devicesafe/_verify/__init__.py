"""Judging one call of an op. Nothing here emits an event or reads an option."""
