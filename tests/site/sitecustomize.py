"""For the processes that tests start. Most are short, and would spend a quarter of their time
looking for garbage among what they import."""

import gc

gc.set_threshold(50_000)
