apiVersion: v2
name: modelyard
description: Name a Hugging Face model; it is inspected, quantized, stored, served, checked and torn down.
type: application
version: 0.1.0
appVersion: 0.1.0
# For the `sleep` hook.
kubeVersion: ">=1.30.0-0"
