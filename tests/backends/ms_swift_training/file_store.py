"""A plugin with which ranks meet in a file. torchrun's own store would listen on every interface."""

import os

from torch import distributed

if "MEETING_FILE" in os.environ:
    distributed.init_process_group(
        "gloo", f"file://{os.environ['MEETING_FILE']}", rank=int(os.environ["RANK"]), world_size=2
    )
