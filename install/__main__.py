"""The installed `cooper` command, and `python -m cooper_rl`."""

import sys

from cooper_rl import cooper


def main() -> None:
    cooper.main(sys.argv[1:])


if __name__ == "__main__":
    main()
