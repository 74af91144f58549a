"""Other tools' files as rows. `files.py` tells them apart by their content."""
