"""Rows to terminal, Markdown, CSV and JSON."""
