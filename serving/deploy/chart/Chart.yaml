apiVersion: v2
name: jax-engine
description: Serves a model over gRPC and HTTP, on GKE's TPU slices, GPUs or CPUs
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0" # For gRPC probes.
