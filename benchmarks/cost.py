"""What it costs to leave firstfault on, in one run. Takes the options of `step_time.py`."""

import start_up
import step_time
import time_to_finding

step_time.main()
start_up.main()
time_to_finding.main()
