"""The one place that intercepts ops: matching, references, the verdict and repairs."""
