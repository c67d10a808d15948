"""The installed `cooper` command. The wheel holds the flat scripts in cooper_rl/, beside this file."""

import sys
from pathlib import Path


def main() -> None:
    sys.path.insert(0, str(Path(__file__).parent))  # for this process only, so `data` and `eval` stay private
    import cooper

    cooper.main(sys.argv[1:])


if __name__ == "__main__":
    main()
