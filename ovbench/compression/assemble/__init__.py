"""From encoded layers to an audited variant on disk."""
