"""Runs ``deepsup-check`` from a checkout."""

from deepsup.cli.train._check import main

if __name__ == "__main__":
    main()
