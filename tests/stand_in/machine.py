"""The files by which Linux shows TPUs."""

import contextlib
import os
from pathlib import Path

TESTS = Path(__file__).parents[1]
PLUGIN = TESTS.parent / "build/dev/libstand_in.so"


class Machine:
    def __init__(self, root):
        self.root = root
        self._terminals = []
        (root / "dev/vfio").mkdir(parents=True)
        (root / "proc").symlink_to("/proc")

    def add_device_file(self, name):
        """A terminal is a character device that any user can make."""
        ours, theirs = os.openpty()
        self._terminals.append(ours)
        (self.root / name).parent.mkdir(exist_ok=True)
        (self.root / name).symlink_to(os.ttyname(theirs))
        os.close(theirs)
        return self.root / name

    def add_pci_device(self, device_id, vendor="0x1ae0", node=True):
        number = len(list(self.root.glob("sys/bus/pci/devices/*")))
        folder = self.root / f"sys/bus/pci/devices/0000:00:{number:02}.0"
        folder.mkdir(parents=True)
        (folder / "vendor").write_text(f"{vendor}\n")
        (folder / "device").write_text(f"{device_id}\n")
        (folder / "iommu_group").symlink_to(f"../../../kernel/iommu_groups/{number}")
        name = f"dev/vfio/{number}"
        return self.add_device_file(name) if node else self.root / name

    def close(self):
        for terminal in self._terminals:
            os.close(terminal)


@contextlib.contextmanager
def with_stand_in(root):
    """A host with four chips. It gives the variables that put a process there."""
    if not PLUGIN.exists():
        raise RuntimeError(f"There is no {PLUGIN}. Run `make test-programs`.")
    with contextlib.closing(Machine(root)) as machine:
        for _ in range(4):
            machine.add_pci_device("0x0062")
        yield {
            "STAND_IN_ROOT": str(root),
            "PYTHONPATH": os.pathsep.join(map(str, [TESTS / "stand_in/site", TESTS])),
            "TORUS_PLATFORM": "tpu",
            "TPU_LIBRARY_PATH": str(PLUGIN),
            "TPU_SKIP_MDS_QUERY": "1",
        }
