import sys

from torch_torus._cli import main

sys.exit(main())
