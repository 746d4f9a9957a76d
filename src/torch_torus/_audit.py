"""The result of `torus run --check`."""

from torch_torus import _C


def summary() -> tuple[str, bool]:
    """The text, and whether any program's results were not the CPU's."""
    agreed, differed, unchecked = _C.audit()
    lines = [
        f"Checked op by op against XLA's CPU plugin: {agreed} programs agree, {len(differed)} "
        f"differ, and {len(unchecked)} could not be checked."
    ]
    lines += [f"  Differs {place}: {text}." for place, text in dict.fromkeys(differed)]
    lines += [f"  Not checked {place}: {text}." for place, text in dict.fromkeys(unchecked)]
    return "\n".join(lines), bool(differed)
