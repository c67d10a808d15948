"""`python -m cooper_rl` runs cooper.py. The wheel puts that file in this package, and a checkout has it beside it."""

import importlib
import importlib.util

importlib.import_module("cooper_rl.cooper" if importlib.util.find_spec("cooper_rl.cooper") else "cooper").main()
