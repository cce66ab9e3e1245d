"""Runs ``deepsup-predict`` from a checkout."""

from deepsup.cli._predict import main

if __name__ == "__main__":
    main()
