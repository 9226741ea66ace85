"""Checks and timings on an NVIDIA GPU: `python -m benchmarks.gpu`."""
