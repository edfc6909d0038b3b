"""Lamella beside onnxruntime and OpenVINO: `python -m benchmarks --help`."""

import os

# Set before the peers are imported, in this process and its children: they otherwise send
# usage data.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["CI"] = "true"
