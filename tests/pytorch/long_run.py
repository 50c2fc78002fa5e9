"""Runs a script as if it had trained for long, so that a faster plan is compiled at once.

python long_run.py [--any-gain] SCRIPT [ARGUMENT ...]

With `--any-gain`, it is compiled even if it would save less time than `Params.min_gain`.
"""

import runpy
import sys
from dataclasses import replace

from haversack.step.payback import Payback

_stock = Payback.of


def paid_back(present, wanted):
    return replace(_stock(present, wanted), compile_seconds=0)


def worth_it(present, wanted):
    return replace(paid_back(present, wanted), gain_share=1.0)


if __name__ == "__main__":
    Payback.of = paid_back
    del sys.argv[0]
    if sys.argv[0] == "--any-gain":
        Payback.of = worth_it
        del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
