#!/bin/sh
# Runs nvcc, and fails if ptxas has serialised `wgmma` or ignored `setmaxnreg`. It reports those only as information.
# ccache replays the output. It goes by the files that nvcc read, since `nvcc -E` shows only one architecture's code.
output=$(CCACHE_DEPEND=1 $(command -v ccache) "$@" 2>&1)
status=$?
[ -z "$output" ] || printf '%s\n' "$output"
case $output in *"Performance Loss"* | *serialized* | *setmaxnreg*) exit 1 ;; esac
exit $status
