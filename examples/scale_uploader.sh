#!/bin/sh
# Add an uploader to a running stack for as long as a batch of models takes. The uploaders share one queue.
#
#     examples/scale_uploader.sh owner/first-model owner/second-model
#
# `modelyard up --scale uploader=2` does the same for the life of the stack.
set -eu

modelyard serve uploader &
uploader=$!
# On SIGTERM it finishes or hands back its job.
trap 'kill "$uploader"; wait "$uploader"' EXIT

ids=$(for repo in "$@"; do modelyard submit "$repo"; done)
for id in $ids; do
    modelyard logs --follow "$id"
done
modelyard list --limit "$#"
