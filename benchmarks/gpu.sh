#!/bin/sh
# All that needs a GPU: the tests marked cuda, then step time with an unfused and a fused optimizer.
set -e
cd "$(dirname "$0")/.."
python3 -c "import torch; torch.cuda.init()"
python3 -m pytest -m cuda
python3 benchmarks/step_time.py --device cuda
python3 benchmarks/step_time.py --device cuda --fused
