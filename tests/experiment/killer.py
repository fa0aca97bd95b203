"""Trains each job in a process of its own, and kills that with SIGKILL at the worst moment.

The jobs are forked from this process, so that torch is imported once.
"""

import json
import os
import signal
import sys

import per_dqn.experiment.api
from per_dqn.run import archive
from per_dqn.training.collector import Collector


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def train_until_killed(run_dir, overrides, moment):
    collect, write_array = Collector.step, archive._write_array

    def step(collector, step):
        if step == moment:
            die()
        collect(collector, step)

    def write(value, zip_file):
        name = write_array(value, zip_file)
        if moment == "writing" and "step-000000000202" in zip_file.filename and name == "3.npy":
            zip_file.fp.flush()
            die()
        return name

    Collector.step, archive._write_array = step, write
    per_dqn.experiment.api.train(overrides.split(), run_dir=run_dir, quiet=True)


if __name__ == "__main__":
    for job in json.loads(sys.argv[1]):
        if not os.fork():
            train_until_killed(*job)
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.wait()[1]) == -signal.SIGKILL, job
