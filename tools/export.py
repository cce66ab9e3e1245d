"""Runs ``deepsup-export`` from a checkout."""

from deepsup.cli.export._export import main

if __name__ == "__main__":
    main()
