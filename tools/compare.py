"""Runs ``deepsup-compare`` from a checkout."""

from deepsup.cli.compare._compare import main

if __name__ == "__main__":
    main()
