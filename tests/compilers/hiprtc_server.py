"""Compiles each pickled program and target on standard input, as the HIP back end would."""

import pickle
import sys
from contextlib import suppress

from sparge._runtime.jit import hiprtc

if __name__ == "__main__":
    with suppress(EOFError):
        while True:
            request = pickle.load(sys.stdin.buffer)
            try:
                result = hiprtc.build(*request)
            except RuntimeError as error:
                result = error
            pickle.dump(result, sys.stdout.buffer)
            sys.stdout.buffer.flush()
