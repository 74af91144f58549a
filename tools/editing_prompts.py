"""Prints requests to correct a paragraph, as JSON Lines. Their answers mostly quote the prompt."""

import argparse
import json
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path, help="WikiText's raw form, with a paragraph on each line.")
lines = (" ".join(line.split()) for line in parser.parse_args().text.read_text().splitlines())
for paragraph in [line for line in lines if 500 < len(line) < 700 and "@" not in line][:32]:
    misspelt = paragraph.replace(" the ", " teh ", 2)
    asked = f"Correct the spelling in this text, and change nothing else.\n\n{misspelt}"
    print(json.dumps({"messages": [{"role": "user", "content": asked}]}))
