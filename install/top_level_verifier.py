"""Installed as `verifier`, the one name at the top level: another name for `cooper_rl.verifier`."""

import importlib
import runpy
import sys

if __name__ == "__main__":
    runpy.run_module("cooper_rl.verifier", run_name="__main__")
else:
    sys.modules[__name__] = importlib.import_module("cooper_rl.verifier")
