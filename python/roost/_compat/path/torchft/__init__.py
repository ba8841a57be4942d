"""What `import torchft` finds under `roost compat`."""

import sys

import roost.torchft
from roost._compat import install

install()
sys.modules[__name__] = roost.torchft
