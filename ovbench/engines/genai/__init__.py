"""Continuous batching in OpenVINO GenAI, for the workload `serve`."""
