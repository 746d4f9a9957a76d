"""A PJRT plugin that behaves as a TPU is documented to, and a made-up machine for it."""
