import os

import torch
from hypothesis import settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# The models are tiny, so more threads only add waiting.
torch.set_num_threads(1)
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")
