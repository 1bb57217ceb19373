#!/bin/sh
# Runs nvcc, and fails if ptxas has serialised `wgmma` or ignored `setmaxnreg`. It reports those only as information.
output=$("$@" 2>&1)
status=$?
[ -z "$output" ] || printf '%s\n' "$output"
case $output in *"Performance Loss"* | *serialized* | *setmaxnreg*) exit 1 ;; esac
exit $status
