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

# Beside the signals' numbers: the run is saving; it has saved; it has decided to go on.
PAUSE, GO_ON, RELAX = 253, 254, 255


def watch(run: int, patience: float, watched: list[int]) -> None:
    if sys.platform == "win32":
        return
    for number in watched:  # A scheduler signals every process.
        signal.signal(number, signal.SIG_IGN)
    steps = [(patience, signal.SIGURG), (1.5 * patience, signal.SIGKILL)]
    due, since, paused = steps[:0], 0.0, False
    while os.getppid() == run:
        armed = due and not paused
        wait = max(since + due[0][0] - time.monotonic(), 0) if armed else 60
        if select.select([0], [], [], wait)[0]:
            if not (data := os.read(0, 1)):
                return
            if data[0] == RELAX:
                due = []
            elif data[0] in (PAUSE, GO_ON):
                since, paused = time.monotonic(), data[0] == PAUSE
            elif data[0] in watched and not due:
                since, due = time.monotonic(), steps[:]
        elif armed and os.getppid() == run:
            number = due.pop(0)[1]
            try:
                if number == signal.SIGKILL:
                    print("error: the run hangs in native code, and is killed", file=sys.stderr)
            finally:
                os.kill(run, number)


if __name__ == "__main__":
    watch(int(sys.argv[1]), float(sys.argv[2]), [int(number) for number in sys.argv[3:]])
