#!/bin/sh
# Add an uploader to a running stack until a batch of models is done. All uploaders take jobs from one queue.
#
#     examples/scale_uploader.sh owner/first-model owner/second-model
#
# `modelyard up --scale uploader=2` keeps a second uploader for as long as the stack runs.
set -eu

modelyard serve uploader &
uploader=$!
# On SIGTERM, the uploader finishes its job or returns it to the queue.
trap 'kill "$uploader"; wait "$uploader"' EXIT

ids=$(for repo in "$@"; do modelyard submit "$repo"; done)
for id in $ids; do
    modelyard logs --follow "$id"
done
modelyard list --limit "$#"
