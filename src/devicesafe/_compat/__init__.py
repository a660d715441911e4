"""The private and version-dependent APIs of torch and the frameworks. No other package names one.

`inventory.py` lists them by the feature that needs them. When one moves, a test fails, and a run that meets the move
goes without that feature and says so in an `unchecked` event.
"""
