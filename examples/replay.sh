#!/bin/sh
# After the cause has been mended, submit again all that failed with one error code in the last day.
#
#     examples/replay.sh repo_not_found --set best_of=4
#
# Running it twice is safe: what has been resubmitted is left out.
set -eu
code=$1
shift

modelyard resubmit --status failed --error-code "$code" --since 1d --dry-run "$@"
modelyard resubmit --status failed --error-code "$code" --since 1d --wait "$@"
