# The names are those of `jax-engine plan --target`. Chips are for each host, and devices in all.
v5e-1: {target: tpu, label: tpu-v5-lite-podslice, topology: 1x1, hosts: 1, chips: 1, devices: 1}
v5e-4: {target: tpu, label: tpu-v5-lite-podslice, topology: 2x2, hosts: 1, chips: 4, devices: 4}
v5e-8: {target: tpu, label: tpu-v5-lite-podslice, topology: 2x4, hosts: 1, chips: 8, devices: 8}
v5e-16: {target: tpu, label: tpu-v5-lite-podslice, topology: 4x4, hosts: 4, chips: 4, devices: 16}
v5e-32: {target: tpu, label: tpu-v5-lite-podslice, topology: 4x8, hosts: 8, chips: 4, devices: 32}
v5e-64: {target: tpu, label: tpu-v5-lite-podslice, topology: 8x8, hosts: 16, chips: 4, devices: 64}
v5e-128: {target: tpu, label: tpu-v5-lite-podslice, topology: 8x16, hosts: 32, chips: 4, devices: 128}
v5e-256: {target: tpu, label: tpu-v5-lite-podslice, topology: 16x16, hosts: 64, chips: 4, devices: 256}
v5p-8: {target: tpu, label: tpu-v5p-slice, topology: 2x2x1, hosts: 1, chips: 4, devices: 4}
v5p-16: {target: tpu, label: tpu-v5p-slice, topology: 2x2x2, hosts: 2, chips: 4, devices: 8}
v5p-32: {target: tpu, label: tpu-v5p-slice, topology: 2x2x4, hosts: 4, chips: 4, devices: 16}
v5p-64: {target: tpu, label: tpu-v5p-slice, topology: 2x4x4, hosts: 8, chips: 4, devices: 32}
v5p-128: {target: tpu, label: tpu-v5p-slice, topology: 4x4x4, hosts: 16, chips: 4, devices: 64}
v5p-256: {target: tpu, label: tpu-v5p-slice, topology: 4x4x8, hosts: 32, chips: 4, devices: 128}
v6e-1: {target: tpu, label: tpu-v6e-slice, topology: 1x1, hosts: 1, chips: 1, devices: 1}
v6e-4: {target: tpu, label: tpu-v6e-slice, topology: 2x2, hosts: 1, chips: 4, devices: 4}
v6e-8: {target: tpu, label: tpu-v6e-slice, topology: 2x4, hosts: 1, chips: 8, devices: 8}
v6e-16: {target: tpu, label: tpu-v6e-slice, topology: 4x4, hosts: 4, chips: 4, devices: 16}
v6e-32: {target: tpu, label: tpu-v6e-slice, topology: 4x8, hosts: 8, chips: 4, devices: 32}
v6e-64: {target: tpu, label: tpu-v6e-slice, topology: 8x8, hosts: 16, chips: 4, devices: 64}
v6e-128: {target: tpu, label: tpu-v6e-slice, topology: 8x16, hosts: 32, chips: 4, devices: 128}
v6e-256: {target: tpu, label: tpu-v6e-slice, topology: 16x16, hosts: 64, chips: 4, devices: 256}
v7x-2: {target: tpu, label: tpu7x, topology: 1x1x1, hosts: 1, chips: 1, devices: 2}
v7x-8: {target: tpu, label: tpu7x, topology: 2x2x1, hosts: 1, chips: 4, devices: 8}
v7x-16: {target: tpu, label: tpu7x, topology: 2x2x2, hosts: 2, chips: 4, devices: 16}
v7x-32: {target: tpu, label: tpu7x, topology: 2x2x4, hosts: 4, chips: 4, devices: 32}
v7x-64: {target: tpu, label: tpu7x, topology: 2x4x4, hosts: 8, chips: 4, devices: 64}
v7x-128: {target: tpu, label: tpu7x, topology: 4x4x4, hosts: 16, chips: 4, devices: 128}
v7x-256: {target: tpu, label: tpu7x, topology: 4x4x8, hosts: 32, chips: 4, devices: 256}
l4: {target: cuda, label: nvidia-l4, hosts: 1, chips: 1, devices: 1}
l4-2: {target: cuda, label: nvidia-l4, hosts: 1, chips: 2, devices: 2}
l4-4: {target: cuda, label: nvidia-l4, hosts: 1, chips: 4, devices: 4}
l4-8: {target: cuda, label: nvidia-l4, hosts: 1, chips: 8, devices: 8}
a100-80gb: {target: cuda, label: nvidia-a100-80gb, hosts: 1, chips: 1, devices: 1}
a100-80gb-2: {target: cuda, label: nvidia-a100-80gb, hosts: 1, chips: 2, devices: 2}
a100-80gb-4: {target: cuda, label: nvidia-a100-80gb, hosts: 1, chips: 4, devices: 4}
a100-80gb-8: {target: cuda, label: nvidia-a100-80gb, hosts: 1, chips: 8, devices: 8}
h100: {target: cuda, label: nvidia-h100-80gb, hosts: 1, chips: 1, devices: 1}
h100-2: {target: cuda, label: nvidia-h100-80gb, hosts: 1, chips: 2, devices: 2}
h100-4: {target: cuda, label: nvidia-h100-80gb, hosts: 1, chips: 4, devices: 4}
h100-8: {target: cuda, label: nvidia-h100-80gb, hosts: 1, chips: 8, devices: 8}
cpu: {target: cpu, hosts: 1, devices: 1}
