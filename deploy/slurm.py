"""Runs a study on SLURM workers, over TLS with certificates that last for this run alone.

    python deploy/slurm.py STUDY STORE --jobs 20 --cores 32 --queue normal

Needs the extra `jobqueue`. The store and this environment must be on a shared file system.
"""

import argparse
import logging
import sys
from pathlib import Path

from dask_jobqueue import SLURMCluster
from distributed import Client

import gsadist as gs


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study")
    parser.add_argument("store")
    parser.add_argument("--jobs", type=int, default=4)
    parser.add_argument("--cores", type=int, default=8)
    parser.add_argument("--memory", default="8GB")
    parser.add_argument("--walltime", default="01:00:00")
    parser.add_argument("--queue")
    parser.add_argument("--interface", help="the network that reaches the nodes, such as ib0")
    args = parser.parse_args()
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("gsadist").setLevel(logging.INFO)

    with (
        SLURMCluster(
            cores=args.cores,
            processes=1,  # The solver releases the GIL, and one process compiles once.
            memory=args.memory,
            walltime=args.walltime,
            queue=args.queue,
            interface=args.interface,
            security=True,
            shared_temp_directory=str(Path.home()),  # for the keys, which only this user can read
            scheduler_options={"dashboard_address": "127.0.0.1:0"},
            worker_extra_args=["--dashboard-address", "127.0.0.1:0", "--no-dashboard"],
        ) as cluster,
        Client(cluster) as client,
    ):
        cluster.scale(jobs=args.jobs)
        results = gs.run(args.study, args.store, client=client)
        print(results.screening().to_string())
    return 3 if results.shortfall else 0


if __name__ == "__main__":
    sys.exit(main())
