"""Kills a worker, the client or the scheduler at random moments, and checks every resumed store."""

import argparse
import random
import shutil
import sys
import tempfile
from pathlib import Path

import gsadist as gs

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from real_cluster import kill_and_resume


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    rng = random.Random(given.seed)
    with tempfile.TemporaryDirectory() as folder:
        whole = gs.run("acetaminophen-21", f"{folder}/whole.zarr", samples=16_384).outputs.compute()
        for i in range(given.kills):
            victim, store = ("worker", "client", "scheduler")[i % 3], f"{folder}/killed.zarr"
            done = kill_and_resume(victim, store, whole, rng.random(), delay=0.3 * rng.random())
            print(f"{i + 1}: the {victim} died after {done} chunks; identical outputs.", flush=True)
            shutil.rmtree(store)


if __name__ == "__main__":
    main()
