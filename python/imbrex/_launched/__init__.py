"""Does what the flags of `imbrex run` ask of a process, once that has imported PyTorch."""

import json
import os

from imbrex_run import environment, gate

from imbrex._automatic import enable
from imbrex._launched import ddp_guard, nested_groups, whole_profile


def start() -> None:
    enable(**json.loads(os.environ.get(environment.OPTIONS, "{}")))
    if environment.PROFILE in os.environ:
        whole_profile.start(os.environ[environment.PROFILE])
    if environment.GATE in os.environ:
        gate.end_with_launcher()
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            nested_groups.install()
            ddp_guard.install()
