"""Timing the workload `serve`."""
