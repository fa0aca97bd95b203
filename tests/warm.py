"""What the server in `processes.py` loads once, so that its forks need not."""

import gc
import tempfile

import helpers
from joblib.externals.loky.backend import context

import per_dqn.cli.train  # noqa: F401

# No update, since autograd's threads would not survive a fork where there is a GPU.
with tempfile.TemporaryDirectory() as folder:
    helpers.train("steps=10 backend=torch device=cpu", run_dir=folder)
context.set_start_method("fork")
gc.freeze()
