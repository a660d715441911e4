"""Checks that users ask for, and their reports."""
