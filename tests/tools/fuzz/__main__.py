import sys

from tests.tools.fuzz.command import main

if __name__ == "__main__":
    sys.exit(main())
