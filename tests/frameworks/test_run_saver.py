import subprocess
import sys

import pytest

import weightsvc

# The upload begins only when the program is about to end.
INTERRUPTED = """
import threading
import time
import numpy as np
import weightsvc
from weightsvc._frameworks import run_saver
from weightsvc._frameworks.capture import capture

interrupted, push = threading.Event(), run_saver.push

def late_push(*arguments):
    interrupted.wait()
    time.sleep(0.2)
    return push(*arguments)

run_saver.push = late_push
options = dict.fromkeys(["every_epochs", "every_steps", "monitor", "mode", "metadata"])
saver = run_saver.RunSaver("run", best_tag="best", **options)
saver.begin(may_have_validation=False)
saver.save(lambda: capture({"w": np.arange(2.0**20)}), {"loss": 1.0}, epoch=1, step=1)
interrupted.set()
raise KeyboardInterrupt
"""


@pytest.mark.slow
def test_a_program_that_is_interrupted_finishes_its_upload():
    ended = subprocess.run([sys.executable, "-c", INTERRUPTED], capture_output=True, text=True, timeout=120)
    assert ended.stderr.endswith("KeyboardInterrupt\n")
    assert weightsvc.open("run:best")["w"][-1] == 2**20 - 1
