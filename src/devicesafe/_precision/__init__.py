"""Telling when 16-bit training goes wrong. Nothing here changes a result."""
