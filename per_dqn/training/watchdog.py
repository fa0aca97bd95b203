"""Ends a run that hangs after a signal: `watchdog.py PID SECONDS SIGNAL...`.

It is a process, because a simulator that hangs in native code keeps every thread waiting. The
run's signals arrive on stdin as bytes. After SECONDS it sends SIGURG, on which the run breaks off
what it is doing and saves. If that does not begin within half as long again, it kills the run.
"""

import os
import select
import signal
import sys
import time

RELAX = 0  # The run is saving, or has decided to go on.


def watch(run: int, patience: float, watched: list[int]) -> None:
    for number in watched:  # A scheduler signals every process.
        signal.signal(number, signal.SIG_IGN)
    due: list[tuple[float, int]] = []
    while os.getppid() == run:
        if select.select([0], [], [], max(due[0][0] - time.monotonic(), 0) if due else 60)[0]:
            if not (byte := os.read(0, 1)):
                return
            if byte[0] == RELAX:
                due = []
            elif byte[0] in watched and not due:
                now = time.monotonic()
                due = [(now + patience, signal.SIGURG), (now + 1.5 * patience, signal.SIGKILL)]
        elif due and os.getppid() == run:
            number = due.pop(0)[1]
            try:
                if number == signal.SIGKILL:
                    print("error: the run hangs in native code, and is killed", file=sys.stderr)
            finally:
                os.kill(run, number)


if __name__ == "__main__":
    watch(int(sys.argv[1]), float(sys.argv[2]), [int(number) for number in sys.argv[3:]])
