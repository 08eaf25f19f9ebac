import sys
from pathlib import Path

# Lets the tests here import the kernels beside them, under any of pytest's import modes.
sys.path.insert(0, str(Path(__file__).parent))
