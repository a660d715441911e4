"""Working around the ops of a model or an optimizer that are known or shown to be wrong."""
