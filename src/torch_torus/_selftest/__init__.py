"""`torus selftest`: for the first person with a chip."""
