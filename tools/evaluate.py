"""Runs ``deepsup-evaluate`` from a checkout."""

from deepsup.cli.evaluate._evaluate import main

if __name__ == "__main__":
    main()
