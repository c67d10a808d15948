"""`python -m cooper_rl` runs cooper.py, which the wheel puts in this package.

The package has no __init__.py, so that this finds the installed file from within a checkout too.
"""

from cooper_rl.cooper import main

main()
