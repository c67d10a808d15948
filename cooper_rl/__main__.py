"""`python -m cooper_rl` runs cooper.py."""

from cooper_rl import cooper

cooper.main()
