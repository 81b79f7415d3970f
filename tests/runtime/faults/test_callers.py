"""Whose line a call is recorded with."""

import sys
import threading

from collectives_runtime.faults.callers import user_frame
from tests.support.jobs import run_job


def in_module(name, source, **names):
    exec(source, namespace := {"__name__": name, **names})
    return namespace["f"]


def test_frames_of_libraries_and_of_generated_code_are_passed_over():
    ours = in_module("collectives.torch.calls", "def f(): return find()", find=user_frame)
    generated = eval("lambda: inner()", {"inner": ours})
    assert in_module("torch.nn", "def f(): return inner()", inner=generated)() is sys._getframe()
    assert in_module("torchvision", "def f(): return inner()", inner=ours)().f_code.co_name == "f"


def test_a_thread_of_a_library_works_for_the_main_one():
    found = []
    work = in_module("torch.autograd", "def f(): add(find())", add=found.append, find=user_frame)
    (thread := threading.Thread(target=work)).start()
    thread.join()
    assert found == [sys._getframe()]


def test_in_a_forked_child_the_main_thread_is_the_one_that_forked():
    script = """
        import os, threading
        from tests.runtime.faults.test_callers import *

        def fork():
            if not (child := os.fork()):
                test_a_thread_of_a_library_works_for_the_main_one()
                print("found", flush=True)
                os._exit(0)
            os.waitpid(child, 0)

        (thread := threading.Thread(target=fork)).start()
        thread.join()
    """
    assert "found" in run_job(script, 1, launcher="bare").check().stdout
