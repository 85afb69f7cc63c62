"""python -m tests.stand_in COMMAND ...: runs the command with the stand-in as its GPU."""

import os
import sys

from tests.stand_in import library

if len(sys.argv) < 2:
    sys.exit(__doc__)
os.execvpe(sys.argv[1], sys.argv[1:], os.environ | library.environment())
