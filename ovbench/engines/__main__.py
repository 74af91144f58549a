"""What stored scripts run, so its name must stay: python -m ovbench.engines ENGINE [FLAGS]"""

import runpy
import sys
from pathlib import Path

_LOOPS = sorted(path.parent.name for path in Path(__file__).parent.glob("*/loop.py"))

if len(sys.argv) < 2 or sys.argv[1] not in _LOOPS:
    sys.exit(f"error: Name one of these engines first: {', '.join(_LOOPS)}.")
runpy.run_module(f"ovbench.engines.{sys.argv.pop(1)}.loop", run_name="__main__", alter_sys=True)
