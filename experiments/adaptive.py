"""The main job. The same as `robust-voice adaptive`."""

import sys

from robust.__main__ import main

if __name__ == "__main__":
    raise SystemExit(main(["adaptive", *sys.argv[1:]]))
