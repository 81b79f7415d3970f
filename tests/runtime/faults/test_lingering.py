import pytest

from tests.support.jobs import run_python

# The call into C outlasts Python, and then looks whether the process still runs.
SOURCE = """
    import ctypes, os, sys, threading, time
    from collectives_runtime.faults.lingering import lingering_at_exit

    def run():
        with lingering_at_exit(5 if sys.argv[1] == "inside" else 0):
            ctypes.CDLL(None).system(f"sleep 2; ls /proc/{os.getpid()}/cwd/ && echo alive".encode())

    with lingering_at_exit(600):
        pass
    threading.Thread(target=run, daemon=True).start()
    time.sleep(0.3)
    sys.exit(7)
"""


@pytest.mark.parametrize("where", ["inside", "outside"])
def test_exit_pauses_only_for_a_thread_inside_the_block(where):
    done = run_python(SOURCE, where, timeout=60)
    assert done.returncode == 7
    assert ("alive" in done.stdout) == (where == "inside")
