import os
import sys

from tests.nullgpu import variables

os.execve(sys.executable, [sys.executable, *sys.argv[2:]], os.environ | variables(sys.argv[1]))
