"""Times a loaded network's first call, and its first with other batch sizes, in a new process.

python -m benchmarks.cpu.first_calls
"""

import concurrent.futures
import multiprocessing

import numpy as np

import qjax
from benchmarks import timing
from benchmarks.cpu.case import model_path
from benchmarks.cpu.models import TFLITE

BATCHES = (1, 7, 64)


def first_calls(path):
    network = qjax.load(model_path(path), target="tflite-micro")
    (tensor,) = network.integer_inputs
    batches = (np.zeros((batch, *tensor.shape[1:]), tensor.dtype) for batch in BATCHES)
    return [timing.first_call(lambda x=x: network.run_integer(x))[1] for x in batches]


def main():
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        times = zip(TFLITE, pool.map(first_calls, TFLITE.values()), strict=True)
        rows = [[name, *(f"{each:.2f}" for each in seconds)] for name, seconds in times]
    print(timing.machine())
    print(timing.markdown(["seconds", *(f"batch {each}" for each in BATCHES)], rows))


if __name__ == "__main__":
    main()
