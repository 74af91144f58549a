"""ovbench's generation loop on OpenVINO, and what it shares with benchmark_app."""
