"""Torus as a platform of vLLM, which finds it by an entry point. It uses only `torch.tpu`."""

VERSION = "0.36.0"
"""The release of vLLM whose inner contracts this keeps."""
