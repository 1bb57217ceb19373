"""Names the environment variables through which the processes of a run learn of its flags."""

OPTIONS = "IMBREX_RUN"  # It holds the arguments of `imbrex.enable`, as JSON.
PROFILE = "IMBREX_RUN_PROFILE"  # It is set under --profile, and then gets the address of the report.
RANKS = "IMBREX_RUN_RANKS"  # It holds the command, and each rank's cores and memory, as JSON.
GATE = "IMBREX_RUN_GATE"  # It holds the address of the notes in which the first rank says whether it uses DDP.
GROUPS = "IMBREX_RUN_GROUPS"  # So many of the processes above this one have started a process group.
