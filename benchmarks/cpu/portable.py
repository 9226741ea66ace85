"""Whole models without generated kernels, as on Windows or after `jax.export`."""

import functools

import numpy as np

import qjax
from benchmarks.cpu.case import Case, model_path, network_macs
from benchmarks.cpu.models import TFLITE
from benchmarks.timing import waiting
from qjax.interop.tflite import write
from tests.interop.tflite.runtimes import Runtime, random_codes


def portable():
    """.tflite models in plain XLA"""
    return {
        f"{name}, batch {batch}": functools.partial(_tflite, path, batch)
        for batch in (1, 8)
        for name, path in TFLITE.items()
    }


def _tflite(path, batch):
    """The peer is LiteRT's reference kernels, whose codes qjax gives. They use one thread."""
    network = qjax.load(model_path(path), target="litert-reference")
    codes = random_codes(np.random.default_rng(0), network.integer_inputs[0], batch)
    reference = Runtime(write(network), "litert-reference")

    def run(codes):
        with qjax.portable():
            return network.run_integer(codes)

    return Case(
        waiting(run, codes),
        reference.batch(codes)[0][:, 0],
        {"LiteRT reference": lambda: [reference.interpreter.invoke() for _ in range(batch)]},
        macs=network_macs(network, batch),
    )
