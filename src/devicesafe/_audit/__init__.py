"""Checking the ops of real training steps, and deciding which steps get that."""
