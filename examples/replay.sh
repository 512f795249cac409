#!/bin/sh
# Resubmit every submission that failed with the given error code in the last day. Fix the cause first.
#
#     examples/replay.sh repo_not_found --set best_of=4
#
# You can safely run it twice, because it skips submissions that have already been resubmitted.
set -eu
code=$1
shift

modelyard resubmit --status failed --error-code "$code" --since 1d --dry-run "$@"
modelyard resubmit --status failed --error-code "$code" --since 1d --wait "$@"
