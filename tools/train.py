"""Runs ``deepsup-train`` from a checkout."""

from deepsup.cli.train._train import main

if __name__ == "__main__":
    main()
