"""Time deepsup against its peers: python tools/benchmark.py --help"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))  # the benchmarks are not part of the installed package
    from benchmarks import main

    main()
