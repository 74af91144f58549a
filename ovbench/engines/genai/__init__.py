"""OpenVINO GenAI's continuous batching, which an export runs on."""
