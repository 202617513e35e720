"""Times gsadist beside its peers, and prints the tables of docs/performance.md.

It needs the extra `bench`, 3 GB of temporary disk, and an otherwise idle machine.
"""

import argparse
import contextlib
import os
import tempfile
from functools import partial
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from bench import features, runs, solves, tasks
from markdown_table import show


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help="by default all")
    parser.add_argument("--models", type=Path, help="a folder of the public model files")
    parser.add_argument("--mcsim", type=Path, help="GNU MCSim built for pbpk_apap.model")
    parser.add_argument("--only", default="", help="part of a model's name, for `solves`")
    given = parser.parse_args()
    folder, mcsim = (path and path.resolve() for path in (given.models, given.mcsim))
    sections = {
        "solves": partial(solves.compare, folder, mcsim, given.only),
        "scale": runs.scale,
        "workers": runs.workers,
        "methods": features.methods,
        "models": partial(features.models, folder),
        "peers": tasks.everything,
    }
    if unknown := set(given.sections) - set(sections):
        parser.error(f"there is no section {unknown.pop()}; choose from {', '.join(sections)}")
    for name in given.sections or sections:
        print(f"\n## {name}\n", flush=True)
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            show(sections[name]())


if __name__ == "__main__":
    main()
