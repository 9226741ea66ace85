"""How many cases the tests of JAX's transformations run, each of which compiles a model."""

import os

# Setting this runs every case, and tries that many random shardings of each.
TRIALS = int(os.environ.get("QJAX_TEST_TRIALS", 0))


def usual(cases, *chosen):
    """The chosen cases, or all of them if `TRIALS` is set."""
    return list(cases if TRIALS else chosen)
