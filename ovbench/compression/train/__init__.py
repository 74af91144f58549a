"""Training that mends a pruned model."""
