"""Run a function once per fork, each time with an exception planted in another call of ours.

It is raised at the start of each of our functions that is called from outside our code, or by one
of the `carriers`: those in which the program's own call runs, and those that only guard others.
"""

import atexit
import json
import os
import sys
import warnings

import firstfault

OURS = os.path.dirname(firstfault.__file__)
# They are `try` and `except` themselves.
SHIELD = {"process.__enter__", "process.__exit__"}


def name_of(code):
    if code.co_filename.startswith(OURS):
        return f"{os.path.basename(code.co_filename)[:-3]}.{code.co_name}"
    return None


def in_fork(work, carriers, planted=None):
    """The result of `work`, and the calls that were seen up to the planted one."""
    reading, writing = os.pipe()
    if child := os.fork():
        os.close(writing)
        with open(reading) as pipe:
            told = pipe.read()
        os.waitpid(child, 0)
        return json.loads(told)
    seen, within = {}, []  # No frame is kept: with its tensors, that would look like a leak.

    def leave(frame, event, _):
        if event == "return":
            within.clear()
        return leave

    def trace(frame, event, _):
        if within or not (name := name_of(frame.f_code)) or name in carriers:
            return None
        caller = frame.f_back
        by = name_of(caller.f_code) if caller else None
        call = f"{by}:{caller.f_lineno} {name}" if by else name
        if name not in SHIELD:
            seen[call] = None
        if call == planted:
            raise ZeroDivisionError("planted")
        within.append(call)
        frame.f_trace_lines = False
        return leave

    try:
        sys.settrace(trace)
        result = work()
        sys.settrace(None)
        atexit._run_exitfuncs()
    except BaseException as error:
        result = repr(error)
    os.write(writing, json.dumps([result, list(seen)]).encode())
    os._exit(0)


def sabotage(work, carriers, only=""):
    """Prints the result, and each planting that changed it. `only` is a prefix of the calls."""
    warnings.simplefilter("ignore")
    carriers = set(carriers.split())
    expected, calls = in_fork(work, carriers)
    outcomes = {call: in_fork(work, carriers, call) for call in calls if call.startswith(only)}
    harmful = {call: str(result) for call, (result, _) in outcomes.items() if result != expected}
    planted = sum(call in seen for call, (_, seen) in outcomes.items())
    print(json.dumps({"result": expected, "planted": planted, "harmful": harmful}))
