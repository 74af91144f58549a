"""From rows to a verdict."""
