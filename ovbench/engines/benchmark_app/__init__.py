"""OpenVINO's own benchmark_app."""
